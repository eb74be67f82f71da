/* Buffers that are filled one after another, and each sent by a thread of its own. */
#pragma once

#include "base/progress.h"
#include "store/net/http.h"

#define MAX_SENDERS 128

struct sender {
	uint8_t *data;
	struct http_request request;
	struct buf query; /* for the request to point to */
	char **etag;	  /* gets a copy of the reply's */
	/* private */
	struct senders *senders;
	size_t capacity;
	pthread_t thread;
	bool is_started;
	atomic_bool has_ended;
	struct ckptfs_error error;
	int rc;
};

struct senders {
	struct sender all[MAX_SENDERS];
	struct progress stop;
	sem_t ended;
	uint64_t memory;
};

void senders_init(struct senders *senders);
/* Cuts off what is still being sent. */
void senders_free(struct senders *senders);

/*
 * Waits for an idle one with room for `size` bytes. It and senders_wait() report the failure of any
 * request, and end when the progress that the thread watches is cancelled.
 */
int senders_take(struct senders *senders, size_t size, struct sender **out,
		 struct ckptfs_error *err);
int sender_start(struct sender *sender, struct ckptfs_error *err);
int senders_wait(struct senders *senders, struct ckptfs_error *err);
