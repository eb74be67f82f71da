#include "engine/readers.h"

struct readers {
	pthread_mutex_t lock;
	SLIST_HEAD(, io) idle;
};

struct readers *readers_new(void)
{
	struct readers *readers = calloc(1, sizeof(*readers));

	if (readers)
		pthread_mutex_init(&readers->lock, NULL);
	return readers;
}

static struct io *take_idle(struct readers *readers)
{
	LOCKED(&readers->lock);
	struct io *io = SLIST_FIRST(&readers->idle);

	if (io)
		SLIST_REMOVE_HEAD(&readers->idle, link);
	return io;
}

void readers_trim(struct readers *readers)
{
	for (struct io *io; (io = take_idle(readers)); free(io))
		io_free(io);
}

void readers_free(struct readers *readers)
{
	if (readers)
		readers_trim(readers);
	free(readers);
}

struct io *readers_take(struct readers *readers)
{
	return take_idle(readers) ?: calloc(1, sizeof(struct io));
}

void readers_return(struct readers *readers, struct io *io)
{
	io_close(io);
	LOCKED(&readers->lock);
	SLIST_INSERT_HEAD(&readers->idle, io, link);
}
