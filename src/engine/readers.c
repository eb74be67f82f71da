#include "engine/readers.h"

/* Finding out the available memory would be a good part of such a load's time. */
#define SURE_TO_FIT (16 * MIB)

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

struct io *readers_take(struct engine *engine, const struct catalog *catalog, struct tally *tally)
{
	struct io *io = take_idle(engine->readers) ?: calloc(1, sizeof(*io));

	if (io)
		io->policy = (struct io_policy){
			.settings = &engine->settings,
			.tally = tally,
			.has_cache = engine->flags & ENGINE_DAEMON,
			.fits = catalog->file_bytes <= SURE_TO_FIT ||
				catalog->file_bytes <= engine_available_memory(engine),
		};
	return io;
}

void readers_return(struct engine *engine, struct io *io)
{
	io_close(io);
	LOCKED(&engine->readers->lock);
	SLIST_INSERT_HEAD(&engine->readers->idle, io, link);
}
