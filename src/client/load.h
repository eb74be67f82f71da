/* The load behind ckptfs.h, shared by the ways in which it can run. */
#pragma once

#include "client/checkpoint.h"
#include "client/link.h"

/* One request of the user's. */
struct target {
	struct request request;
	struct request_size size;
	enum ckptfs_memory memory;
	/* Set anew for each run. */
	struct gpu_allocation allocation;
	enum ckptfs_way way; /* LOCAL, IPC, BOUNCE or UPDATED */
};

struct ckptfs_load {
	struct ckptfs *ckpt;
	struct engine *engine;
	ARRAY(struct target) targets;
	struct arena arena; /* for their boxes and strides */
	struct caller_streams streams;
	bool expect_more;
	struct ckptfs_marks *marks; /* that it leaves, or NULL */
	bool follows;		    /* it goes on from them too */
	bool only_checks;	    /* and stops before its first write */
	pid_t started_in;	    /* the process that runs it; 0 once it was waited for */
	struct task task;
	struct tally tally;
	struct ckptfs_error fallback;
	struct ckptfs_load_report report;
	char way[256];
};

/*
 * The first finds each target's device and way, and waits for the caller's work. The second fills
 * the targets that are not updated. The caller holds the engine's GPUs.
 */
int load_prepare(struct ckptfs_load *load, struct ckptfs_error *err);
int load_fill(struct ckptfs_load *load, struct ckptfs_error *err);
/* Runs a load that has marks. */
int load_marked(struct ckptfs_load *load, struct ckptfs_error *err);
/* The set of the targets' ways. */
unsigned load_ways(const struct ckptfs_load *load);

/*
 * These have the mount's daemon fill the targets whose way they are. -ENODEV if it cannot. With
 * `release`, a success also lets it give back its GPU memory.
 */
int load_by_ipc(struct ckptfs_load *load, struct link *link, bool release,
		struct ckptfs_error *err);
int load_by_bounce(struct ckptfs_load *load, struct link *link, struct ckptfs_error *err);
