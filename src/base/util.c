#include "base/util.h"

#include <signal.h>

void *array_push(void *items, size_t *count, size_t *capacity, size_t item_size)
{
	char *array;

	memcpy(&array, items, sizeof(array));
	if (*count == *capacity) {
		size_t wanted = *capacity ? *capacity * 2 : 1;

		array = reallocarray(array, wanted, item_size);
		if (!array)
			return NULL;
		memcpy(items, &array, sizeof(array));
		*capacity = wanted;
	}
	return memset(array + (*count)++ * item_size, 0, item_size);
}

int thread_start(pthread_t *thread, void *(*run)(void *), void *arg)
{
	sigset_t all, before;
	int rc;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	rc = pthread_create(thread, NULL, run, arg);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return -rc;
}
