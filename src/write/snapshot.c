#include "write/snapshot.h"

#include "write/capture.h"

#define MAX_COPIERS 16
#define SHORT_WHILE (50 * NS_PER_MS)

enum batch_state { UNREAD, CAPTURING, HELD, TAKEN };

struct held {
	enum batch_state state;
	bool urgent; /* one of its sources is not steady */
	struct tray *tray;
};

struct copier {
	struct snapshot *snapshot;
	struct capturer capturer;
	pthread_t thread;
};

struct snapshot {
	struct ckptfs_staging *staging;
	size_t count;
	struct held *batches;
	struct frame *frames;
	struct copier copiers[MAX_COPIERS];
	unsigned started;
	/* Under the staging's lock, as are the batches. */
	size_t cursor;	  /* goes over the batches twice, first for the urgent ones */
	size_t needed[2]; /* batches whose sources are yet to be read: the urgent ones, and all */
	unsigned busy;	  /* copiers that are not waiting for room */
	bool starved;	  /* there have been none since a batch was last claimed */
	bool stopping;
};

static void wait_for_change(struct ckptfs_staging *staging)
{
	pthread_cond_wait(&staging->changed, &staging->lock);
}

static void count_read(struct snapshot *snapshot, const struct held *batch)
{
	snapshot->needed[false] -= batch->urgent;
	snapshot->needed[true]--;
	pthread_cond_broadcast(&snapshot->staging->changed);
}

static struct held *next_unread(struct snapshot *snapshot)
{
	for (; !snapshot->stopping && snapshot->cursor < 2 * snapshot->count; snapshot->cursor++) {
		struct held *batch = &snapshot->batches[snapshot->cursor % snapshot->count];

		if (batch->state == UNREAD &&
		    (batch->urgent || snapshot->cursor >= snapshot->count))
			return batch;
	}
	return NULL;
}

/* Room comes first: the writer may be waiting for a batch that has been claimed. */
static struct held *claim(struct snapshot *snapshot, struct tray **tray)
{
	struct ckptfs_staging *staging = snapshot->staging;
	struct held *batch;

	if (*tray && (*tray)->size - (*tray)->used < CAPTURE_ROOM)
		staging_release(staging, TAKE(*tray));
	while ((batch = next_unread(snapshot)) && !*tray) {
		*tray = staging_take(staging, CAPTURE_ROOM,
				     (snapshot->needed[true] - 1) * BATCH_SIZE + CAPTURE_ROOM);
		if (*tray)
			break;
		if (--snapshot->busy == 0 && !snapshot->starved) {
			snapshot->starved = true;
			pthread_cond_broadcast(&staging->changed);
		}
		wait_for_change(staging);
		snapshot->busy++;
	}
	if (batch) {
		batch->state = CAPTURING;
		snapshot->starved = false;
	}
	return batch;
}

/* After a failure, the batch is left to the writer, which will meet the cause and report it. */
static void *copy(void *arg)
{
	struct copier *copier = arg;
	struct snapshot *snapshot = copier->snapshot;
	struct ckptfs_staging *staging = snapshot->staging;
	struct tray *tray = NULL;

	LOCKED(&staging->lock);
	for (struct held *batch; (batch = claim(snapshot, &tray));) {
		size_t index = (size_t)(batch - snapshot->batches);
		int rc;

		pthread_mutex_unlock(&staging->lock);
		rc = capture_batch(&copier->capturer, index, tray,
				   snapshot->frames + index * BATCH_FRAMES, NULL);
		pthread_mutex_lock(&staging->lock);
		if (rc < 0) {
			batch->state = UNREAD;
			snapshot->stopping = true;
			break;
		}
		batch->state = HELD;
		batch->tray = tray;
		tray->users++;
		count_read(snapshot, batch);
	}
	staging_release(staging, tray);
	staging->copiers--;
	if (--snapshot->busy == 0)
		snapshot->starved = true;
	pthread_cond_broadcast(&staging->changed);
	return NULL;
}

/*
 * Loading kernels and allocating may wait for a whole device, so the caller's thread does them,
 * where they cannot come between its collectives. Returns whether any source is on a GPU.
 */
static bool survey(struct snapshot *snapshot, const struct pieces *pieces)
{
	struct gpu *ready = NULL;

	for (size_t i = 0; i < pieces->count; i++) {
		const struct piece *piece = &pieces->items[i];

		if (piece->gpu && piece->gpu != ready)
			staging_scratch(snapshot->staging, ready = piece->gpu, CAPTURE_SCRATCH);
		if (piece->origin.steady)
			continue;
		for (size_t at = piece->offset / BATCH_SIZE;
		     at * BATCH_SIZE < piece->offset + piece->size; at++) {
			snapshot->needed[false] += !snapshot->batches[at].urgent;
			snapshot->batches[at].urgent = true;
		}
	}
	snapshot->needed[true] = snapshot->count;
	return ready;
}

/* Each has a tray to itself, so a small state gets few. With none, the writer reads it all. */
static void start_copiers(struct snapshot *snapshot, const struct pieces *pieces, uint64_t end,
			  unsigned most)
{
	struct ckptfs_staging *staging = snapshot->staging;
	uint64_t wanted = MIN(div_up(end, 2 * TRAY_SIZE), MIN(most, staging->engine->cpus));

	LOCKED(&staging->lock);
	while (staging->copiers)
		wait_for_change(staging);
	for (; snapshot->started < wanted; snapshot->started++) {
		struct copier *copier = &snapshot->copiers[snapshot->started];

		copier->snapshot = snapshot;
		copier->capturer = (struct capturer){ .pieces = pieces,
						      .staging = staging,
						      .seat = snapshot->started };
		if (thread_start(&copier->thread, copy, copier) < 0)
			break;
	}
	staging->copiers = snapshot->busy = snapshot->started;
	snapshot->starved = !snapshot->started;
}

DEFINE_CLEANUP(struct snapshot, snapshot_free)

int snapshot_start(const struct pieces *pieces, uint64_t end, struct ckptfs_staging *staging,
		   struct snapshot **out, struct ckptfs_error *err)
{
	CLEANUP(snapshot_freep) struct snapshot *snapshot = calloc(1, sizeof(*snapshot));

	if (!snapshot)
		return error_no_memory(err);
	snapshot->staging = staging;
	snapshot->count = div_up(end, BATCH_SIZE);
	snapshot->batches = calloc(snapshot->count + 1, sizeof(*snapshot->batches));
	snapshot->frames = calloc(snapshot->count * BATCH_FRAMES + 1, sizeof(*snapshot->frames));
	if (!snapshot->batches || !snapshot->frames)
		return error_no_memory(err);
	start_copiers(snapshot, pieces, end,
		      survey(snapshot, pieces) ? CAPTURE_SEATS : MAX_COPIERS);
	*out = TAKE(snapshot);
	return 0;
}

struct ckptfs_staging *snapshot_staging(const struct snapshot *snapshot)
{
	return snapshot->staging;
}

const struct frame *snapshot_take(struct snapshot *snapshot, size_t index)
{
	struct held *batch = &snapshot->batches[index];

	LOCKED(&snapshot->staging->lock);
	while (batch->state == CAPTURING || (batch->state == UNREAD && !snapshot->starved))
		wait_for_change(snapshot->staging);
	batch->state = TAKEN;
	return batch->tray ? snapshot->frames + index * BATCH_FRAMES : NULL;
}

void snapshot_done(struct snapshot *snapshot, size_t index)
{
	struct held *batch = &snapshot->batches[index];

	LOCKED(&snapshot->staging->lock);
	if (batch->tray)
		staging_release(snapshot->staging, TAKE(batch->tray));
	else
		count_read(snapshot, batch);
}

bool snapshot_frees_soon(struct snapshot *snapshot, bool all)
{
	struct ckptfs_staging *staging = snapshot->staging;
	const struct timespec deadline = deadline_in(SHORT_WHILE);

	LOCKED(&staging->lock);
	while (snapshot->needed[all])
		if (pthread_cond_clockwait(&staging->changed, &staging->lock, CLOCK_MONOTONIC,
					   &deadline))
			return false;
	return true;
}

static void stop_copiers(struct snapshot *snapshot)
{
	pthread_mutex_lock(&snapshot->staging->lock);
	snapshot->stopping = true;
	pthread_cond_broadcast(&snapshot->staging->changed);
	pthread_mutex_unlock(&snapshot->staging->lock);
	while (snapshot->started) {
		struct copier *copier = &snapshot->copiers[--snapshot->started];

		pthread_join(copier->thread, NULL);
		capturer_free(&copier->capturer);
	}
}

void snapshot_end(struct snapshot *snapshot)
{
	stop_copiers(snapshot);
	LOCKED(&snapshot->staging->lock);
	for (size_t i = 0; i < snapshot->count; i++)
		staging_release(snapshot->staging, TAKE(snapshot->batches[i].tray));
	snapshot->needed[false] = snapshot->needed[true] = 0;
	pthread_cond_broadcast(&snapshot->staging->changed);
}

void snapshot_free(struct snapshot *snapshot)
{
	if (!snapshot)
		return;
	free(snapshot->batches);
	free(snapshot->frames);
	free(snapshot);
}
