#include "engine/readers.h"

/* Finding out the available memory would be a good part of such a load's time. */
#define SURE_TO_FIT (16 * MIB)

struct readers {
	pthread_mutex_t lock;
	SLIST_HEAD(, reader) idle;
};

struct readers *readers_new(void)
{
	struct readers *readers = calloc(1, sizeof(*readers));

	if (readers)
		pthread_mutex_init(&readers->lock, NULL);
	return readers;
}

static struct reader *take_idle(struct readers *readers)
{
	LOCKED(&readers->lock);
	struct reader *reader = SLIST_FIRST(&readers->idle);

	if (reader)
		SLIST_REMOVE_HEAD(&readers->idle, link);
	return reader;
}

void readers_trim(struct readers *readers)
{
	for (struct reader *reader; (reader = take_idle(readers)); free(reader)) {
		ring_close(&reader->ring);
		free(reader->queue.items);
		free(reader->fetcher.scratch);
	}
}

void readers_free(struct readers *readers)
{
	if (readers)
		readers_trim(readers);
	free(readers);
}

int reader_take(struct engine *engine, const struct catalog *catalog, struct tally *tally,
		struct reader **out, struct ckptfs_error *err)
{
	struct reader *reader = take_idle(engine->readers);

	if (!reader)
		reader = calloc(1, sizeof(*reader));
	if (!reader)
		return error_no_memory(err);
	reader->engine = engine;
	reader->tally = tally;
	reader->sweeps = false;
	reader->gate = NULL;
	reader->in_mount = catalog->mount_generation;
	reader->fits = catalog->file_bytes <= SURE_TO_FIT ||
		       catalog->file_bytes <= engine_available_memory(engine);
	*out = reader;
	return 0;
}

void reader_return(struct reader *reader)
{
	struct readers *readers = reader->engine->readers;

	reader_close(reader);
	LOCKED(&readers->lock);
	SLIST_INSERT_HEAD(&readers->idle, reader, link);
}
