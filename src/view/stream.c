/*
 * Read-ahead happens on the output side: a window is a slot that a worker fills with a coming range
 * of the view, already gathered and cast, and that is then lent to readers without a copy. A window
 * that fails is ignored, so that each reader meets exactly the faults in its own range.
 */
#include "view/stream.h"

#include "view/segments.h"

#define NEAR_WINDOWS 8
#define MAX_WINDOWS 48 /* ahead of a server */
/* A stream stops reading ahead when this many are in use beyond the two for each of its windows. */
#define OTHER_SLOTS_IN_USE 80
#define MAX_PARTS (2 * MAX_WINDOWS + 1)
/* How far reads may overtake one another, and how many may pass before a gap has to be filled. */
#define MAX_GAP (16 * MIB)
#define MAX_READS_WITH_GAP 32
/* Threads that fault in a mapping side by side send hundreds of these at once. */
#define SMALL_READ (128 * KIB)

struct window {
	struct job job; /* first, so that a job is its window */
	struct view_stream *stream;
	struct window *previous; /* held, if it has to be filled first */
	enum tangle tangle;
	struct slot *slot;
	uint64_t offset, length;
	uint64_t lent; /* bytes, under the stream's lock */
	atomic_uint holders;
	atomic_bool unwanted, done;
	pthread_mutex_t lock; /* lets one thread finish the job */
	bool finished, filled;
};

/* Reads that cover a range between them, though perhaps not in order. */
struct run {
	uint64_t begin, end, bytes;
	unsigned reads_with_gap;
};

struct windows {
	struct window *items[MAX_WINDOWS]; /* ascending and disjoint */
	size_t count;
};

struct view_stream {
	const struct view *view;
	struct engine *engine;
	enum keep keep;
	size_t most_windows;
	pthread_mutex_t lock;
	struct run run;
	struct windows windows;
	uint64_t last_use; /* of read-ahead */
};

static bool await_window(struct window *window)
{
	LOCKED(&window->lock);

	if (!window->finished)
		job_finish(&window->job);
	window->finished = true;
	return window->filled;
}

/* This may wait for storage, so never call it under the stream's lock. */
static void release_window(struct window *window)
{
	if (--window->holders)
		return;
	window->unwanted = true;
	await_window(window);
	pool_release(window->stream->engine->pool, window->slot);
	pthread_mutex_destroy(&window->lock);
	free(window);
}

static void let_go(struct windows *held)
{
	for (size_t i = held->count; i-- > 0;)
		release_window(held->items[i]);
}

/* One reader goes through a decoder's output once; the kernel's requests overtake one another. */
static enum keep tangle_keep(const struct engine *engine, enum tangle tangle)
{
	return tangle == TANGLE_BLOCKS || (tangle && engine->flags & ENGINE_DAEMON) ? KEEP_CACHED :
										      KEEP_NOTHING;
}

/*
 * Fresh memory for a block costs more time than reading it does. So a scan keeps no blocks, and
 * windows that run side by side take so few threads that the pool's spare slots suffice.
 */
static struct transfer window_transfer(const struct window *window)
{
	struct engine *engine = window->stream->engine;

	if (window->tangle)
		return (struct transfer){ .engine = engine,
					  .keep = tangle_keep(engine, window->tangle) };
	return (struct transfer){ .engine = engine,
				  .width = (unsigned)div_up(engine->settings.threads, 4) };
}

static bool fill_window(struct job *job)
{
	struct window *window = (struct window *)job;
	struct ckptfs_error ignored;

	if (window->previous) {
		await_window(window->previous);
		release_window(window->previous);
	}
	window->filled =
		!window->unwanted && view_transfer(window->stream->view, transfer_run,
						   window_transfer(window), slot_data(window->slot),
						   window->offset, window->length, &ignored) == 0;
	window->done = true;
	return true;
}

static struct window *last_window(const struct view_stream *stream)
{
	return stream->windows.count ? stream->windows.items[stream->windows.count - 1] : NULL;
}

static bool start_window(struct view_stream *stream, uint64_t offset, uint64_t length)
{
	struct window *window = malloc(sizeof(*window));
	struct slot *slot = window ? pool_borrow(stream->engine->pool, -1, length) : NULL;
	enum tangle tangle = view_tangle(stream->view, offset);

	if (!slot) {
		free(window);
		return false;
	}
	*window = (struct window){ .job = { .work = fill_window, .width = 1 },
				   .stream = stream,
				   .previous = tangle ? last_window(stream) : NULL,
				   .tangle = tangle,
				   .slot = slot,
				   .offset = offset,
				   .length = length,
				   .holders = 1,
				   .lock = PTHREAD_MUTEX_INITIALIZER };
	if (window->previous)
		window->previous->holders++;
	stream->windows.items[stream->windows.count++] = window;
	job_start(stream->engine->workers, &window->job);
	return true;
}

/* Adds a read to the run, or begins another with it. */
static void run_add(struct run *run, uint64_t offset, uint64_t end)
{
	uint64_t span;

	run->begin = MIN(run->begin, offset);
	run->end = MAX(run->end, end);
	run->bytes += end - offset;
	span = run->end - run->begin;
	run->reads_with_gap = run->bytes == span ? 0 : run->reads_with_gap + 1;
	if (run->bytes > span || span - run->bytes > MAX_GAP ||
	    run->reads_with_gap > MAX_READS_WITH_GAP)
		*run = (struct run){ offset, end, end - offset, 0 };
}

/*
 * How far to read past a run. Someone who reads from the start probably wants it all; elsewhere the
 * run may be one slice of many, so it has to be longer and is trusted less.
 */
static uint64_t run_reach(const struct run *run, uint64_t most)
{
	if (run->reads_with_gap || run->bytes <= (run->begin ? SLOT_SIZE : 2 * MIB))
		return 0;
	return MIN(run->begin ? run->bytes / 4 : run->bytes * 4, most);
}

static void read_ahead(struct view_stream *stream, uint64_t reach)
{
	const struct window *last = last_window(stream);
	uint64_t size = view_size(stream->view), step = MIN(round_down(reach, MIB), SLOT_SIZE);
	uint64_t offset = MAX(stream->run.end, last ? last->offset + last->length : 0);

	while (offset < MIN(stream->run.end + reach, size) &&
	       stream->windows.count < stream->most_windows &&
	       pool_status(stream->engine->pool, 0).slots_in_use <
		       OTHER_SLOTS_IN_USE + 2 * stream->most_windows &&
	       start_window(stream, offset, MIN(step, size - offset)))
		offset += step;
}

/*
 * Holds the windows that a read meets, and moves those of no more use to `spent`. A stray read
 * leaves them be; only a run that reads ahead elsewhere takes their places.
 */
static void plan_read(struct view_stream *stream, uint64_t offset, uint64_t end,
		      struct windows *met, struct windows *spent)
{
	LOCKED(&stream->lock);
	struct windows *windows = &stream->windows;
	const struct run *run = &stream->run;
	uint64_t farthest = stream->most_windows * SLOT_SIZE, reach;
	size_t kept = 0;

	run_add(&stream->run, offset, end);
	reach = run_reach(run, farthest);
	for (size_t i = 0; i < windows->count; i++) {
		struct window *window = windows->items[i];
		uint64_t window_end = window->offset + window->length;
		bool elsewhere = window_end <= run->end || window->offset > run->end + farthest;

		if (window->offset < end && offset < window_end) {
			window->lent += MIN(end, window_end) - MAX(offset, window->offset);
			window->holders++;
			met->items[met->count++] = window;
		}
		if (window->lent >= window->length || (reach && elsewhere))
			spent->items[spent->count++] = window;
		else
			windows->items[kept++] = window;
	}
	windows->count = kept;
	if (reach || met->count)
		stream->last_use = now_ns();
	read_ahead(stream, reach);
}

/* The answer to one read: parts of windows, and parts read on the spot into a buffer of its own. */
struct answer {
	struct view_stream *stream;
	uint64_t offset, at;
	uint8_t *buffer; /* on the stack for a small read, else in `slot` once it is needed */
	struct slot *slot;
	struct iovec parts[MAX_PARTS];
	int count;
};

static void answer_free(struct answer *answer)
{
	if (answer->slot)
		pool_release(answer->stream->engine->pool, answer->slot);
}

static void add_part(struct answer *answer, void *data, uint64_t end)
{
	answer->parts[answer->count++] = (struct iovec){ data, end - answer->at };
	answer->at = end;
}

static int read_up_to(struct answer *answer, uint64_t end, struct ckptfs_error *err)
{
	const struct view_stream *stream = answer->stream;
	enum keep keep = stream->keep;
	uint8_t *to;

	if (answer->at >= end)
		return 0;
	if (!answer->buffer) {
		answer->slot = pool_borrow(stream->engine->pool, -1, end - answer->offset);
		if (!answer->slot)
			return error_no_memory(err);
		answer->buffer = slot_data(answer->slot);
	}
	to = answer->buffer + (answer->at - answer->offset);
	if (!keep)
		keep = tangle_keep(stream->engine, view_tangle(stream->view, answer->at));
	TRY(view_read(stream->view, stream->engine, keep, to, answer->at, end - answer->at, err));
	add_part(answer, to, end);
	return 0;
}

int view_stream_read(struct view_stream *stream, uint64_t offset, uint64_t length,
		     int (*use)(void *arg, const struct iovec *parts, int count), void *arg,
		     struct ckptfs_error *err)
{
	CLEANUP(let_go) struct windows met = { 0 }, spent = { 0 };
	uint8_t small[SMALL_READ];
	CLEANUP(answer_free)
	struct answer answer = { .stream = stream,
				 .offset = offset,
				 .at = offset,
				 .buffer = length <= SMALL_READ ? small : NULL };
	const struct view *view = stream->view;
	uint64_t size = view_size(view), end = offset + MIN(length, size - MIN(offset, size));

	if (offset < end && end <= view->head.len)
		add_part(&answer, view->head.data + offset, end);
	if (offset < end && view->body_size && !view->no_read_ahead)
		plan_read(stream, offset, end, &met, &spent);
	for (size_t i = 0; i < met.count && answer.at < end; i++) {
		struct window *window = met.items[i];

		if (!await_window(window))
			continue;
		TRY(read_up_to(&answer, window->offset, err));
		add_part(&answer, slot_data(window->slot) + (answer.at - window->offset),
			 MIN(end, window->offset + window->length));
	}
	TRY(read_up_to(&answer, end, err));
	return use(arg, answer.parts, answer.count);
}

void view_stream_rest(struct view_stream *stream, uint64_t idle_since)
{
	CLEANUP(let_go) struct windows spent = { 0 };
	LOCKED(&stream->lock);

	if (stream->last_use > idle_since)
		return;
	for (size_t i = 0; i < stream->windows.count; i++)
		if (!stream->windows.items[i]->done)
			return;
	spent = stream->windows;
	stream->windows.count = 0;
}

int view_stream_new(const struct view *view, struct engine *engine, enum keep keep,
		    struct view_stream **out, struct ckptfs_error *err)
{
	*out = malloc(sizeof(**out));
	if (!*out)
		return error_no_memory(err);
	**out = (struct view_stream){ .view = view,
				      .engine = engine,
				      .keep = keep,
				      .most_windows = catalog_is_far(view->catalog) ? MAX_WINDOWS :
										      NEAR_WINDOWS,
				      .lock = PTHREAD_MUTEX_INITIALIZER };
	return 0;
}

void view_stream_free(struct view_stream *stream)
{
	if (!stream)
		return;
	let_go(&stream->windows);
	pthread_mutex_destroy(&stream->lock);
	free(stream);
}
