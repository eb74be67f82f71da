/*
 * What the kernel knows of the mount. A node under a checkpoint belongs to one generation and never
 * changes, so the kernel may cache it for good. It does not keep the catalog open. Thread-safe.
 */
#pragma once

#include <sys/queue.h>

#include "fs/directory.h"
#include "fs/site.h"

/* What a lookup finds. */
struct facts {
	struct entry entry;
	uint64_t stamp; /* its snapshot's; a place's tells which folder or file it is */
	uint64_t size;
	int64_t mtime_ns;
	struct audience audience;
};

struct node {
	struct facts facts; /* a place's are those of the first lookup */
	struct site *site;
	uint64_t inode;		      /* the same whenever it is looked up */
	atomic_bool was_read;	      /* the kernel may have pages of it */
	_Atomic(struct view *) stats; /* the text of a KIND_STAT, from its first open on */
	bool was_stored;	      /* the kernel has been given that text */
	struct image *image;	      /* under the lock of the images */
	/* private */
	uint64_t refs;
	LIST_ENTRY(node) link;
	/* From here on, the key. */
	struct node *parent;
	uint64_t stamp;
	char name[];
};

struct nodes {
	pthread_mutex_t lock;
	struct table table;
	LIST_HEAD(, node) all;
	atomic_size_t boxes; /* how many are of KIND_BOX */
};

uint64_t node_inode(const struct node *parent, const char *name, uint64_t stamp);
/*
 * Finds or makes a node, and adds a reference. A place has a `path` in the source, and the root has
 * no parent. NULL when out of memory.
 */
struct node *node_get(struct nodes *nodes, struct sites *sites, struct node *parent,
		      const char *name, const struct facts *facts, const char *path);
void node_hold(struct nodes *nodes, struct node *node);
void node_put(struct nodes *nodes, struct node *node, uint64_t count);
/* Calls `visit`, without the lock, for each node that `wanted` chooses. */
int nodes_each(struct nodes *nodes, bool (*wanted)(void *arg, const struct node *node),
	       void (*visit)(void *arg, struct node *node), void *arg, struct ckptfs_error *err);
size_t nodes_count(struct nodes *nodes);
void nodes_free(struct nodes *nodes);
