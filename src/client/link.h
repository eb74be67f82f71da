/* A handle on a checkpoint's directory in a mount, over which requests go to the daemon. */
#pragma once

#include "engine/transfer.h"

struct link {
	const struct catalog *catalog;
	struct progress *progress; /* of the whole load */
	struct tally *tally;
	int fd;
	struct ckptfs_ioc_add add; /* the requests not sent yet */
	ARRAY(size_t) origins;	   /* for each on the handle, its index in the load */
	uint64_t bytes;		   /* that they write */
};

int link_open(const struct catalog *catalog, struct progress *progress, struct tally *tally,
	      struct link **out, struct ckptfs_error *err);
/* Whether the daemon would make a GPU context just for this load. */
bool link_needs_context(const struct link *link);
void link_close(struct link *link);
DEFINE_CLEANUP(struct link, link_close)

/* Adds a checked request. A very long list runs in parts, so this may run those before it. */
int link_add(struct link *link, const struct request *request,
	     const struct ckptfs_ioc_buffer *buffer, size_t origin, struct ckptfs_error *err);
/* Runs what was added, while reporting progress and passing on a cancellation. */
int link_run(struct link *link, uint32_t flags, struct ckptfs_error *err);

/* False if the daemon offers no source for this very generation. */
bool link_ask_for_source(const struct catalog *catalog, struct ckptfs_ioc_source *offer);
/* Lets the daemon give back its GPU memory. */
void link_release_gpu(const struct catalog *catalog);
