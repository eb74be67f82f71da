/* Buffers that any threads fill, and that are then each sent by a thread of their own. */
#pragma once

#include <sys/queue.h>

#include "base/progress.h"

struct sender {
	uint8_t *data;
	/* For sender_start(). It runs without the lock, and watches a progress that ends it. */
	int (*send)(struct sender *sender, struct ckptfs_error *err);
	void *arg;
	size_t number, size; /* for `send` */
	/* private */
	struct senders *senders;
	size_t capacity;
	pthread_t thread;
	bool has_thread;
	SLIST_ENTRY(sender) on_all, on_idle;
};

struct senders {
	/* Over the rest, and over what their users know of them. */
	pthread_mutex_t lock;
	pthread_cond_t changed;
	/* private */
	SLIST_HEAD(, sender) all, idle;
	size_t taken, sending; /* the first includes the second */
	uint64_t memory, most; /* bytes, and senders */
	bool is_ending;
	struct progress stop;
	struct ckptfs_error failure; /* the first, once it has a code */
};

void senders_init(struct senders *senders);
/* Cuts off what is still being sent. */
void senders_free(struct senders *senders);

/*
 * The rest need the lock. Those that wait report the first failure, and end when the progress that
 * the thread watches is cancelled.
 */

/* Gives an idle one with room for `size` bytes, or else NULL after a senders_pause(). */
int senders_take(struct senders *senders, size_t size, struct sender **out,
		 struct ckptfs_error *err);
/* It becomes idle again by one of these two. */
int sender_start(struct sender *sender, struct ckptfs_error *err);
void sender_return(struct sender *sender);
/* Waits for a change, or a short while. */
int senders_pause(struct senders *senders, struct ckptfs_error *err);
/* After the last has started: waits until none is sending. */
int senders_wait(struct senders *senders, struct ckptfs_error *err);
/* Counts as the failure of one of them. */
void senders_fail(struct senders *senders, const struct ckptfs_error *failure);
