/*
 * A job at least `threads` wide is "wide", and the wide jobs that are running divide that width
 * between them. Threads are started whenever a job has room and none is idle, so threads stuck in
 * one job are not missed by the next.
 */
#include "base/workers.h"

#define MAX_THREADS_FACTOR 4

struct workers {
	pthread_mutex_t lock;
	pthread_cond_t wake;
	TAILQ_HEAD(, job) jobs; /* not yet exhausted */
	ARRAY(pthread_t) started;
	unsigned threads;
	unsigned widest;  /* by how much a job has been wider than that */
	unsigned idle;	  /* asleep, with no ticket for them */
	unsigned tickets; /* each wakes one */
	unsigned coming;  /* woken or started, and not yet looking for a job */
	_Atomic unsigned wide_jobs;
	bool stopping;
};

static bool is_wide(const struct job *job)
{
	return job->width > 1 && job->width >= job->workers->threads;
}

static unsigned share_of(const struct job *job)
{
	unsigned wide_jobs = job->workers->wide_jobs;

	if (!is_wide(job))
		return job->width;
	return (unsigned)div_up(job->width - job->spared, MAX(wide_jobs, 1));
}

bool job_is_crowded(const struct job *job)
{
	return job->active > share_of(job);
}

static void *serve(void *arg);

static bool start_thread(struct workers *workers)
{
	pthread_t *thread;

	if (workers->started.count >=
	    (size_t)MAX(workers->threads, 8) * MAX_THREADS_FACTOR + workers->widest)
		return false;
	thread = ARRAY_PUSH(&workers->started);
	if (thread && thread_start(thread, serve, workers) == 0)
		return true;
	workers->started.count -= thread != NULL;
	return false;
}

static void recruit(struct workers *workers)
{
	unsigned room = 0;
	struct job *job;

	TAILQ_FOREACH(job, &workers->jobs, link)
		room += share_of(job) - MIN(job->active, share_of(job));
	for (; workers->coming < room; workers->coming++) {
		if (workers->idle) {
			workers->idle--;
			workers->tickets++;
			pthread_cond_signal(&workers->wake);
		} else if (!start_thread(workers)) {
			break;
		}
	}
}

/* Called with the lock held and with this thread counted in `active`. */
static void work_on(struct workers *workers, struct job *job)
{
	bool exhausted;

	WATCHING(job->watched);
	pthread_mutex_unlock(&workers->lock);
	exhausted = job->work(job);
	pthread_mutex_lock(&workers->lock);
	job->active--;
	if (exhausted && !job->exhausted) {
		job->exhausted = true;
		TAILQ_REMOVE(&workers->jobs, job, link);
		if (is_wide(job)) {
			workers->wide_jobs--;
			recruit(workers);
		}
	}
	pthread_cond_signal(&job->left);
}

static void *serve(void *arg)
{
	struct workers *workers = arg;

	LOCKED(&workers->lock);
	workers->coming--;
	while (!workers->stopping) {
		struct job *job;

		TAILQ_FOREACH(job, &workers->jobs, link)
			if (job->active < share_of(job))
				break;
		if (job) {
			job->active++;
			work_on(workers, job);
			continue;
		}
		workers->idle++;
		while (!workers->tickets && !workers->stopping)
			pthread_cond_wait(&workers->wake, &workers->lock);
		workers->tickets--;
		workers->coming--;
	}
	return NULL;
}

struct workers *workers_new(unsigned threads)
{
	struct workers *workers = calloc(1, sizeof(*workers));

	if (workers) {
		pthread_mutex_init(&workers->lock, NULL);
		pthread_cond_init(&workers->wake, NULL);
		TAILQ_INIT(&workers->jobs);
		workers->threads = threads;
	}
	return workers;
}

void workers_free(struct workers *workers)
{
	if (!workers)
		return;
	pthread_mutex_lock(&workers->lock);
	workers->stopping = true;
	pthread_cond_broadcast(&workers->wake);
	pthread_mutex_unlock(&workers->lock);
	for (size_t i = 0; i < workers->started.count; i++)
		pthread_join(workers->started.items[i], NULL);
	free(workers->started.items);
	free(workers);
}

static void offer(struct workers *workers, struct job *job, unsigned active)
{
	job->workers = workers;
	job->watched = active ? progress_watched() : NULL;
	job->active = active;
	job->exhausted = false;
	pthread_cond_init(&job->left, NULL);
	TAILQ_INSERT_TAIL(&workers->jobs, job, link);
	workers->wide_jobs += is_wide(job);
	if (job->width > workers->threads)
		workers->widest = MAX(workers->widest, job->width - workers->threads);
	recruit(workers);
}

static void see_through(struct job *job)
{
	while (!job->exhausted || job->active) {
		if (!job->exhausted && job->active < share_of(job)) {
			job->active++;
			work_on(job->workers, job);
		} else {
			pthread_cond_wait(&job->left, &job->workers->lock);
		}
	}
	pthread_cond_destroy(&job->left);
}

void job_start(struct workers *workers, struct job *job)
{
	LOCKED(&workers->lock);
	offer(workers, job, 0);
}

void job_finish(struct job *job)
{
	LOCKED(&job->workers->lock);
	see_through(job);
}

void job_widen(struct job *job, unsigned width)
{
	if (!is_wide(job))
		return;
	LOCKED(&job->workers->lock);
	job->width = width;
	recruit(job->workers);
}

void job_run(struct workers *workers, struct job *job)
{
	if (job->width == 1) {
		job->workers = workers;
		job->active = 1;
		while (!job->work(job))
			continue;
		return;
	}
	LOCKED(&workers->lock);
	offer(workers, job, 1);
	work_on(workers, job);
	see_through(job);
}

struct loop {
	struct job job;
	size_t count;
	int (*step)(void *arg, size_t index, struct ckptfs_error *err);
	void *arg;
	const struct progress *progress;
	_Atomic size_t next;
	struct first_error failure;
};

static bool work_on_loop(struct job *job)
{
	struct loop *loop = (struct loop *)job;
	struct ckptfs_error err;

	WATCHING(loop->progress);
	do {
		size_t index;
		int rc;

		if (loop->failure.rc || (index = loop->next++) >= loop->count)
			return true;
		rc = progress_check(loop->progress, &err);
		first_error_note(&loop->failure, rc < 0 ? rc : loop->step(loop->arg, index, &err),
				 &err);
	} while (!job_is_crowded(job));
	return false;
}

int workers_for(struct workers *workers, size_t count, unsigned width,
		int (*step)(void *arg, size_t index, struct ckptfs_error *err), void *arg,
		const struct progress *progress, struct ckptfs_error *err)
{
	struct loop loop = {
		.job = { .work = work_on_loop, .width = (unsigned)MAX(MIN(width, count), 1) },
		.count = count,
		.step = step,
		.arg = arg,
		.progress = progress,
	};

	job_run(workers, &loop.job);
	return first_error_result(&loop.failure, err);
}
