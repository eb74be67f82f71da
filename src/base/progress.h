/* How far some work has come, and the wish to stop it. Any thread may read or cancel. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "base/error.h"

struct progress {
	_Atomic uint64_t done, total; /* bytes; whoever starts the work sets the total */
	atomic_bool cancelled;
};

/* -ECANCELED once cancelled. `progress` may be NULL. */
int progress_check(const struct progress *progress, struct ckptfs_error *err);

/*
 * Long waits deep within a call, such as for a server, end once the progress that their thread
 * watches is cancelled. WATCHING() holds until the end of the scope, and NULL changes nothing.
 */
const struct progress *progress_watched(void);
const struct progress *progress_watch(const struct progress *progress);
void progress_unwatch(const struct progress **before);
#define WATCHING(watched)         \
	CLEANUP(progress_unwatch) \
	const struct progress *watched_ __attribute__((unused)) = progress_watch(watched)

/* Work on a thread of its own, watched by the thread that waits for it. */
struct task {
	int (*run)(void *arg, struct progress *progress, struct ckptfs_error *err);
	void *arg;
	struct progress progress;
	/* private */
	pthread_t thread;
	sem_t ended;
	int rc;
	struct ckptfs_error error;
};

int task_start(struct task *task, struct ckptfs_error *err);
/* Whether task_wait() would return at once. */
bool task_has_ended(struct task *task);
/* Waits for the task's result. `report` may be NULL; it can cancel the task. */
int task_wait(struct task *task, ckptfs_progress_fn report, void *arg, struct ckptfs_error *err);
