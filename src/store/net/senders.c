#include "store/net/senders.h"

#include <sys/resource.h>

#include "base/memory.h"

#define MOST_MEMORY GIB
#define MEMORY_SHARE 8	 /* of what is available */
#define LEAST_SENDERS 16 /* however large the parts are */
#define SENDER_FILES 6	 /* a socket and libcurl's own descriptors, and as many for readers */
#define POLL (50 * NS_PER_MS)

void senders_init(struct senders *senders)
{
	struct rlimit files = { .rlim_cur = RLIM_INFINITY };

	getrlimit(RLIMIT_NOFILE, &files);
	*senders = (struct senders){
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
		.memory = MIN(memory_status().available / MEMORY_SHARE, MOST_MEMORY),
		.most = files.rlim_cur / SENDER_FILES,
	};
}

void senders_fail(struct senders *senders, const struct ckptfs_error *failure)
{
	if (!senders->failure.code)
		senders->failure = *failure;
	pthread_cond_broadcast(&senders->changed);
}

static int check(const struct senders *senders, struct ckptfs_error *err)
{
	TRY(progress_check(progress_watched(), err));
	if (senders->failure.code)
		return error_set(err, senders->failure.code, "%s", senders->failure.message);
	return 0;
}

int senders_pause(struct senders *senders, struct ckptfs_error *err)
{
	struct timespec deadline = deadline_in(POLL);

	TRY(check(senders, err));
	pthread_cond_clockwait(&senders->changed, &senders->lock, CLOCK_MONOTONIC, &deadline);
	return 0;
}

int senders_wait(struct senders *senders, struct ckptfs_error *err)
{
	senders->is_ending = true;
	while (senders->sending)
		TRY(senders_pause(senders, err));
	return check(senders, err);
}

void sender_return(struct sender *sender)
{
	struct senders *senders = sender->senders;

	SLIST_INSERT_HEAD(&senders->idle, sender, on_idle);
	senders->taken--;
	pthread_cond_broadcast(&senders->changed);
}

static void *run(void *arg)
{
	struct sender *sender = arg;
	struct senders *senders = sender->senders;
	AUTO_FREE uint8_t *spent = NULL; /* freed here, beside the request that follows the parts */
	struct ckptfs_error error;
	int rc;

	WATCHING(&senders->stop);
	rc = sender->send(sender, &error);
	LOCKED(&senders->lock);
	if (rc < 0)
		senders_fail(senders, &error);
	if (senders->is_ending) {
		spent = TAKE(sender->data);
		sender->capacity = 0;
	}
	senders->sending--;
	sender_return(sender);
	return NULL;
}

int sender_start(struct sender *sender, struct ckptfs_error *err)
{
	int rc = thread_start(&sender->thread, run, sender);

	if (rc < 0)
		return error_set(err, -rc, "cannot start a thread: %s", strerror(-rc));
	sender->has_thread = true;
	sender->senders->sending++;
	return 0;
}

static void join(struct sender *sender)
{
	if (sender->has_thread)
		pthread_join(sender->thread, NULL);
	sender->has_thread = false;
}

static struct sender *take_idle(struct senders *senders)
{
	struct sender *sender = SLIST_FIRST(&senders->idle);

	if (sender) {
		SLIST_REMOVE_HEAD(&senders->idle, on_idle);
		join(sender);
	} else if ((sender = calloc(1, sizeof(*sender)))) {
		sender->senders = senders;
		SLIST_INSERT_HEAD(&senders->all, sender, on_all);
	}
	return sender;
}

/* Only one that is sending is sure to come back, so the limit holds only while there is one. */
int senders_take(struct senders *senders, size_t size, struct sender **out,
		 struct ckptfs_error *err)
{
	uint64_t limit = MAX(MIN(senders->memory / size, senders->most), LEAST_SENDERS);
	struct sender *sender;

	*out = NULL;
	if (senders->sending && senders->taken >= limit)
		return senders_pause(senders, err);
	TRY(check(senders, err));
	sender = take_idle(senders);
	if (sender && sender->capacity < size) {
		free(sender->data);
		sender->data = alloc_for_io(size);
		sender->capacity = sender->data ? size : 0;
	}
	if (!sender || !sender->data)
		return error_no_memory(err);
	senders->taken++;
	*out = sender;
	return 0;
}

void senders_free(struct senders *senders)
{
	struct sender *it;

	senders->stop.cancelled = true;
	SLIST_FOREACH(it, &senders->all, on_all)
		join(it);
	for (; (it = SLIST_FIRST(&senders->all)); free(it)) {
		SLIST_REMOVE_HEAD(&senders->all, on_all);
		free(it->data);
	}
}
