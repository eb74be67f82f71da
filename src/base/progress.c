#include "base/progress.h"

#define REPORT_EVERY (50 * NS_PER_MS)

int progress_check(const struct progress *progress, struct ckptfs_error *err)
{
	return progress && progress->cancelled ? error_set(err, ECANCELED, "cancelled") : 0;
}

static _Thread_local const struct progress *watched;

const struct progress *progress_watched(void)
{
	return watched;
}

const struct progress *progress_watch(const struct progress *progress)
{
	const struct progress *before = watched;

	watched = progress ?: before;
	return before;
}

void progress_unwatch(const struct progress **before)
{
	watched = *before;
}

static void *run_task(void *arg)
{
	struct task *task = arg;

	WATCHING(&task->progress);
	task->rc = task->run(task->arg, &task->progress, &task->error);
	sem_post(&task->ended);
	return NULL;
}

int task_start(struct task *task, struct ckptfs_error *err)
{
	int rc;

	sem_init(&task->ended, 0, 0);
	rc = thread_start(&task->thread, run_task, task);
	return rc < 0 ? error_set(err, -rc, "cannot start a thread: %s", strerror(-rc)) : 0;
}

bool task_has_ended(struct task *task)
{
	int posts = 0;

	sem_getvalue(&task->ended, &posts);
	return posts > 0;
}

static bool ends_soon(struct task *task)
{
	struct timespec deadline = deadline_in(REPORT_EVERY);

	return !sem_clockwait(&task->ended, CLOCK_MONOTONIC, &deadline);
}

int task_wait(struct task *task, ckptfs_progress_fn report, void *arg, struct ckptfs_error *err)
{
	struct progress *progress = &task->progress;

	while (report && !progress->cancelled && !ends_soon(task))
		if (report(arg, progress->done, progress->total))
			progress->cancelled = true;
	pthread_join(task->thread, NULL);
	sem_destroy(&task->ended);
	if (report && task->rc >= 0 && !progress->cancelled)
		report(arg, progress->done, progress->total);
	if (task->rc < 0 && err)
		*err = task->error;
	return task->rc;
}
