/*
 * An image is a whole file of the mount in huge pages of memory. The kernel reads and maps it by
 * passthrough, without the daemon and without a page cache to fill. Thread-safe.
 */
#pragma once

#include "fs/node.h"
#include "fs/passthrough.h"

/* Zero is a mount without images, once `lock` and `filled` are initialized. */
struct images {
	pthread_mutex_t lock;
	pthread_cond_t filled;
	/* private */
	struct fuse_session *session;
	struct nodes *nodes;
	int folder; /* the root of a tmpfs that is mounted nowhere */
	uint64_t limit;
	uint64_t promised; /* to files whose pages are being allotted */
	LIST_HEAD(, image) all;
};

/* How one open file is served. */
struct image_use {
	struct image *image;
	int backing; /* 0 if its reads come to the daemon */
};

/* Once passthrough_answer_init() has run. The images take at most `limit` bytes together. */
int images_start(struct images *all, struct fuse_session *session, struct nodes *nodes,
		 uint64_t limit, struct ckptfs_error *err);
/* Whether to call image_open() for a file of this size. */
bool images_cover(const struct images *all, uint64_t size);
/*
 * Makes the node's image or waits for it, unless `progress` is cancelled. If there is no room or
 * a read fails, the file is served as usual, and its own reads report any damage.
 */
int image_open(struct images *all, struct node *node, const struct view *view,
	       struct engine *engine, struct progress *progress, struct image_use *out,
	       struct ckptfs_error *err);
void image_close(struct images *all, const struct image_use *use);
/* Drops those that nobody has had open or mapped since then: of one site, or of all if NULL. */
void images_drop(struct images *all, const struct site *site, uint64_t idle_since);
uint64_t images_bytes(const struct images *all);
void images_free(struct images *all);
