/*
 * Fills the kernel's cache of a file ahead of its reader. Left alone, the kernel gets each page on
 * the reader's own thread, and asks the daemon for a request or two at a time. Thread-safe.
 */
#pragma once

#include <limits.h>

#include "engine/engine.h"

#define MAX_PREFILLS 2

/* A file of the mount, and how its reader has fared. */
struct prefill_order {
	const void *reader;
	char path[PATH_MAX]; /* below the mount point */
	uint64_t inode, size;
	uint64_t position;
	uint64_t asked;	      /* the bytes that it has read */
	uint64_t disk_before; /* the engine's count when it began */
};

struct prefill {
	struct prefills *all;
	struct prefill_order order;
	pthread_t thread;
	bool started; /* and not joined yet */
	_Atomic pid_t opener;
	atomic_bool stopped, ended;
	_Atomic uint64_t taken; /* pieces */
	int fd;
};

/* Set all but the private fields. */
struct prefills {
	struct engine *engine;
	const char *mountpoint;
	dev_t device;
	pthread_mutex_t lock;
	/* private */
	bool closed, was_dumpable;
	int running;
	struct prefill slots[MAX_PREFILLS];
};

/* Returns whether to ask again later. It never waits, and a failure only costs speed. */
bool prefill_start(struct prefills *all, const struct prefill_order *order);
void prefill_cancel(struct prefills *all, const void *reader);
/* Whether a request of that thread is a prefill's own. */
bool prefills_include(const struct prefills *all, pid_t thread);
/* Ends them all, for good. Requests must still be served meanwhile. */
void prefills_close(struct prefills *all);
