#include "engine/engine.h"

#include <sched.h>
#include <sys/resource.h>

#include "base/memory.h"
#include "engine/readers.h"
#include "engine/recode.h"
#include "store/backend.h"

/* These fill a PCIe 5 link from the page cache, and keep a disk's queue full on few cores too. */
#define DEFAULT_THREADS 16U
/* A connection brings some 90 MB/s after 50 ms of waiting, so it takes many to fill a fast link. */
#define FAR_THREADS 192U
#define FAR_THREAD_FILES 8 /* a socket, libcurl's own descriptors, and those of `cache_dir` */
#define DEFAULT_REQUEST_SIZE MIB
#define DEFAULT_QUEUE_DEPTH 16
#define CACHE_SHARE 4 /* of the available memory */
/* Finding out the available memory would be a good part of such a load's time. */
#define SURE_TO_FIT (16 * MIB)

#define RECODE_IDLE_TIME NS_PER_S
#define GPU_IDLE_TIME (2 * NS_PER_S)
#define MEMORY_IDLE_TIME (300 * NS_PER_S)
#define MEMORY_RESERVE_SHARE 16 /* of all memory: with less available, the cache gives way */

static unsigned count_cpus(void)
{
	cpu_set_t set;

	return sched_getaffinity(0, sizeof(set), &set) ? DEFAULT_THREADS :
							 (unsigned)CPU_COUNT(&set);
}

bool catalog_is_far(const struct catalog *catalog)
{
	for (size_t i = 0; catalog && i < catalog->files.count; i++)
		if (catalog->files.items[i]->role != FILE_ASSET &&
		    catalog->files.items[i]->file.backend->is_far)
			return true;
	return false;
}

unsigned engine_width(struct engine *engine, const struct catalog *catalog)
{
	struct rlimit files = { .rlim_cur = RLIM_INFINITY };
	uint64_t fitting;

	if (engine->threads_given || !catalog_is_far(catalog))
		return engine->settings.threads;
	getrlimit(RLIMIT_NOFILE, &files);
	fitting = MIN(files.rlim_cur / FAR_THREAD_FILES,
		      engine_available_memory(engine) / 4 / SLOT_SIZE);
	return (unsigned)MAX(MIN(fitting, FAR_THREADS), DEFAULT_THREADS);
}

uint64_t engine_available_memory(struct engine *engine)
{
	if (!engine->available_memory)
		engine->available_memory = memory_status().available;
	return engine->available_memory;
}

static void fill_in_defaults(struct engine *engine)
{
	struct engine_settings *settings = &engine->settings;
	unsigned cpus = count_cpus();

	engine->threads_given = settings->threads;
	if (!settings->threads)
		settings->threads = DEFAULT_THREADS;
	engine->cpus = MIN(cpus, settings->threads);
	engine->crowding = engine->cpus - MIN(engine->cpus, cpus - cpus / 4);
	if (!settings->request_size)
		settings->request_size = DEFAULT_REQUEST_SIZE;
	if (!settings->queue_depth)
		settings->queue_depth = DEFAULT_QUEUE_DEPTH;
	if (!settings->cache_given)
		settings->cache = engine->flags & ENGINE_DAEMON ?
					  engine_available_memory(engine) / CACHE_SHARE :
					  0;
}

int engine_new(const struct engine_settings *settings, unsigned flags, struct engine **out,
	       struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = calloc(1, sizeof(*engine));

	if (!engine)
		return error_no_memory(err);
	if (settings)
		engine->settings = *settings;
	engine->flags = flags;
	pthread_mutex_init(&engine->gpu_lock, NULL);
	fill_in_defaults(engine);
	engine->workers = workers_new(engine->settings.threads);
	/* A worker holds at most two blocks and a staging slot, and a gate adds half as many. */
	engine->pool = pool_new(engine->settings.cache,
				5 * MAX(engine->settings.threads, DEFAULT_THREADS));
	engine->gpus = gpus_new(flags & ENGINE_DAEMON);
	engine->readers = readers_new();
	if (!engine->workers || !engine->pool || !engine->gpus || !engine->readers)
		return error_no_memory(err);
	*out = TAKE(engine);
	return 0;
}

void engine_free(struct engine *engine)
{
	if (!engine)
		return;
	workers_free(engine->workers);
	readers_free(engine->readers);
	pool_free(engine->pool);
	gpus_free(engine->gpus);
	free(engine);
}

struct io *engine_take_io(struct engine *engine, const struct catalog *catalog, struct tally *tally)
{
	struct io *io = readers_take(engine->readers);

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

void engine_return_io(struct engine *engine, struct io *io)
{
	readers_return(engine->readers, io);
}

bool engine_has_gpu_at_hand(struct engine *engine)
{
	return engine->flags & ENGINE_KEEP_GPU || gpus_count(engine->gpus);
}

void engine_hold_gpus(struct engine *engine)
{
	LOCKED(&engine->gpu_lock);
	engine->gpu_holders++;
}

/* After a failure they are closed even if kept, so that the next load gets a fresh context. */
static void close_gpus_if_idle(struct engine *engine, bool wanted)
{
	if (engine->gpu_holders ||
	    !((wanted && !(engine->flags & ENGINE_KEEP_GPU)) || gpus_failed(engine->gpus)))
		return;
	pool_unpin_all(engine->pool);
	gpus_close(engine->gpus);
}

void engine_release_gpus(struct engine *engine, bool now)
{
	LOCKED(&engine->gpu_lock);
	engine->gpu_holders--;
	engine->gpu_idle_since = now_ns();
	close_gpus_if_idle(engine, now);
}

struct sweep {
	struct engine *engine;
	uint64_t deadline;
};

static int recode_next(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct sweep *sweep = arg;
	struct block_id id;

	(void)index;
	(void)err;
	while (!sweep->engine->transfers && now_ns() < sweep->deadline &&
	       pool_next_changed(sweep->engine->pool, &id))
		recode_block(sweep->engine->pool, &id, KEEP_NOTHING);
	return 0;
}

/* Stops when a transfer begins. Half of the processors are left to other programs. */
static void recode_cache(struct engine *engine, uint64_t deadline)
{
	unsigned width = (unsigned)div_up(engine->cpus, 2);

	if (pool_next_changed(engine->pool, NULL))
		workers_for(engine->workers, width, width, recode_next,
			    &(struct sweep){ engine, deadline }, NULL, NULL);
}

uint64_t engine_tend(struct engine *engine)
{
	struct memory_status memory = memory_status();
	uint64_t reserve = memory.total / MEMORY_RESERVE_SHARE, now = now_ns();
	uint64_t idle_since = now - MIN(now, MEMORY_IDLE_TIME);
	bool is_short = memory.available < reserve;

	engine->available_memory = memory.available;
	pool_shrink(engine->pool, idle_since, is_short ? 2 * reserve - memory.available : 0);
	if (is_short || engine->busy_at < idle_since)
		readers_trim(engine->readers);
	if (engine->busy_at + RECODE_IDLE_TIME < now)
		recode_cache(engine, now + NS_PER_S / 2);
	LOCKED(&engine->gpu_lock);
	close_gpus_if_idle(engine, now_ns() - engine->gpu_idle_since >= GPU_IDLE_TIME);
	return is_short ? now : idle_since;
}
