/*
 * Long-lived threads that help with jobs. The thread that waits for a job works on it too, so a job
 * advances however busy or stuck the others are, and a job's work may run further jobs.
 */
#pragma once

#include <sys/queue.h>

#include "base/progress.h"

struct workers;

struct job {
	/*
	 * Does pieces of the job, and returns true once none is left to begin. If it does many, it
	 * asks job_is_crowded() between them, and returns false to make room for another job.
	 */
	bool (*work)(struct job *job);
	_Atomic unsigned width; /* the most threads that may be in `work` at once */
	unsigned spared; /* a wide job does without so many, to leave their cores to others */
	/* private */
	struct workers *workers;
	const struct progress *watched; /* by the thread that runs it, and so by its helpers */
	_Atomic unsigned active;
	bool exhausted;
	pthread_cond_t left;
	TAILQ_ENTRY(job) link;
};

/* `threads` is how many the wide jobs share between them. NULL when out of memory. */
struct workers *workers_new(unsigned threads);
void workers_free(struct workers *workers);

/* Offers the job to the workers. It must be finished with job_finish(). */
void job_start(struct workers *workers, struct job *job);
/* Works on a started job until nothing is left, and waits for the threads that helped. */
void job_finish(struct job *job);
/* Both, without waking a worker for the calling thread's part. */
void job_run(struct workers *workers, struct job *job);
bool job_is_crowded(const struct job *job);
/* From within its `work`: raises the width of a job that has all the threads already. */
void job_widen(struct job *job, unsigned width);

/*
 * Calls `step` for each index below `count`, begun in order, on at most `width` threads. Stops at
 * the first failure or when `progress`, which may be NULL, is cancelled.
 */
int workers_for(struct workers *workers, size_t count, unsigned width,
		int (*step)(void *arg, size_t index, struct ckptfs_error *err), void *arg,
		const struct progress *progress, struct ckptfs_error *err);
