/* The load behind ckptfs.h, shared by the ways in which it can run. */
#pragma once

#include "client/checkpoint.h"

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
	bool bypassed;		    /* this run has read a mount's source */
	struct task task;
	struct tally tally;
	struct ckptfs_error fallback;
	struct ckptfs_load_report report;
	char way[256];
};
