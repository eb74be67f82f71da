#include "store/net/senders.h"

#include "base/memory.h"

#define MOST_MEMORY GIB
#define MEMORY_SHARE 8	 /* of what is available */
#define LEAST_SENDERS 16 /* however large the parts are */
#define POLL (50 * NS_PER_MS)

void senders_init(struct senders *senders)
{
	sem_init(&senders->ended, 0, 0);
	senders->memory = MIN(memory_status().available / MEMORY_SHARE, MOST_MEMORY);
}

static int send_request(struct sender *sender, struct ckptfs_error *err)
{
	const char *etag;

	WATCHING(&sender->senders->stop);
	TRY(http_run(&sender->request, 1, err));
	etag = http_reply_header(&sender->request.reply, "ETag");
	if (!*etag || strpbrk(etag, "<>&"))
		return error_set(err, EPROTO, "%s: the server gives a part no usable ETag",
				 sender->request.name);
	*sender->etag = strdup(etag);
	return *sender->etag ? 0 : error_no_memory(err);
}

static void *run(void *arg)
{
	struct sender *sender = arg;

	sender->rc = send_request(sender, &sender->error);
	http_request_free(&sender->request);
	sender->has_ended = true;
	sem_post(&sender->senders->ended);
	return NULL;
}

int sender_start(struct sender *sender, struct ckptfs_error *err)
{
	int rc;

	sender->has_ended = false;
	rc = thread_start(&sender->thread, run, sender);
	sender->is_started = rc == 0;
	return rc < 0 ? error_set(err, -rc, "cannot start a thread: %s", strerror(-rc)) : 0;
}

/* Waits until at most `most` are busy. */
static int wait_until(struct senders *senders, size_t most, struct ckptfs_error *err)
{
	for (;;) {
		uint64_t at = now_ns() + POLL;
		size_t busy = 0;

		TRY(progress_check(progress_watched(), err));
		for (struct sender *it = senders->all; it < senders->all + MAX_SENDERS; it++) {
			if (it->is_started && it->has_ended) {
				pthread_join(it->thread, NULL);
				it->is_started = false;
			}
			if (!it->is_started && it->rc < 0)
				return error_set(err, -it->rc, "%s", it->error.message);
			busy += it->is_started;
		}
		if (busy <= most)
			return 0;
		sem_clockwait(&senders->ended, CLOCK_MONOTONIC,
			      &(struct timespec){ (time_t)(at / NS_PER_S), (long)(at % NS_PER_S) });
	}
}

int senders_wait(struct senders *senders, struct ckptfs_error *err)
{
	return wait_until(senders, 0, err);
}

int senders_take(struct senders *senders, size_t size, struct sender **out,
		 struct ckptfs_error *err)
{
	struct sender *sender = senders->all;

	TRY(wait_until(senders, MIN(MAX(senders->memory / size, LEAST_SENDERS), MAX_SENDERS) - 1,
		       err));
	while (sender->is_started)
		sender++;
	if (sender->capacity < size) {
		free(sender->data);
		sender->data = alloc_for_io(size);
		sender->capacity = sender->data ? size : 0;
	}
	sender->senders = senders;
	sender->query.len = 0;
	*out = sender;
	return sender->data ? 0 : error_no_memory(err);
}

void senders_free(struct senders *senders)
{
	senders->stop.cancelled = true;
	for (struct sender *it = senders->all; it < senders->all + MAX_SENDERS; it++) {
		if (it->is_started)
			pthread_join(it->thread, NULL);
		free(it->data);
		buf_free(&it->query);
	}
	sem_destroy(&senders->ended);
}
