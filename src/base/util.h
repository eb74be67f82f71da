/* Small helpers that every part uses: scoped cleanup, rounding, growing arrays, the clock. */
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define NS_PER_MS ((uint64_t)1000000)
#define NS_PER_S ((uint64_t)1000000000)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(format_at, args_at) __attribute__((format(printf, format_at, args_at)))

/* Returns a failed call's negative errno from the enclosing function. */
#define TRY(call)                   \
	do {                        \
		int rc_ = (call);   \
		if (rc_ < 0)        \
			return rc_; \
	} while (0)

/* `CLEANUP(buf_free) struct buf text = {0};` calls buf_free(&text) when the scope ends. */
#define CLEANUP(function) __attribute__((cleanup(function)))

/* Defines `function##p`, for CLEANUP on a pointer that `function` frees. */
#define DEFINE_CLEANUP(type, function)                 \
	static inline void function##p(type **pointer) \
	{                                              \
		if (*pointer)                          \
			function(*pointer);            \
	}

/* Moves a pointer out of a variable that has a CLEANUP. */
#define TAKE(pointer)                                   \
	({                                              \
		__typeof__(pointer) taken_ = (pointer); \
		(pointer) = NULL;                       \
		taken_;                                 \
	})

static inline void freep(void *pointer)
{
	free(*(void **)pointer);
}

static inline void closep(const int *fd)
{
	int saved = errno;

	if (*fd >= 0)
		close(*fd);
	errno = saved;
}

static inline void unlockp(pthread_mutex_t **mutex)
{
	pthread_mutex_unlock(*mutex);
}

#define AUTO_FREE CLEANUP(freep)
#define AUTO_CLOSE CLEANUP(closep)

/* Holds a mutex until the scope ends. */
#define LOCKED(mutex)                                                                \
	CLEANUP(unlockp) __attribute__((unused)) pthread_mutex_t *locked_ = (mutex); \
	pthread_mutex_lock(locked_)

static inline uint64_t round_down(uint64_t value, uint64_t unit)
{
	return value - value % unit;
}

static inline uint64_t div_up(uint64_t value, uint64_t unit)
{
	return value / unit + (value % unit != 0);
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
	return div_up(value, unit) * unit;
}

/* Requests and copies hold host and device addresses alike as numbers. */
static inline void *as_pointer(uint64_t address)
{
	return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* For qsort: -1, 0 or 1. */
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static inline uint64_t now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

/* For a wait on CLOCK_MONOTONIC. */
static inline struct timespec deadline_in(uint64_t ns)
{
	uint64_t at = now_ns() + ns;

	return (struct timespec){ (time_t)(at / NS_PER_S), (long)(at % NS_PER_S) };
}

/* A growing array. Zero is the empty one; free(array.items) releases it. */
#define ARRAY(type)                     \
	struct {                        \
		type *items;            \
		size_t count, capacity; \
	}

/* Appends a zeroed item and yields a pointer to it, or NULL when out of memory. */
#define ARRAY_PUSH(array)                                                         \
	((__typeof__((array)->items))array_push(&(array)->items, &(array)->count, \
						&(array)->capacity,               \
						sizeof(__typeof__(*(array)->items))))

void *array_push(void *items, size_t *count, size_t *capacity, size_t item_size);

/* Starts a thread that takes no signals, so that they reach the program's own threads. */
int thread_start(pthread_t *thread, void *(*run)(void *), void *arg);
