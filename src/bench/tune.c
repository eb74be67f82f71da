#include "bench/tune.h"

#include <stddef.h>

#define PROBE_BYTES (64 * MIB)
#define PASSES_IN_BUDGET 60
#define SEARCH_SHARE 0.7 /* of the budget; the rest confirms the result and finds the limit */
#define CONFIRM_ROUNDS 5
#define WORTHWHILE 1.05 /* a smaller gain may be noise */
#define DISK_MARGIN 1.25

struct search {
	struct bench *bench;
	struct trial trial; /* the best so far */
	double speed;
	uint64_t began, budget; /* in ns */
	uint64_t done_before;
};

static double budget_spent(const struct search *search)
{
	return (double)(now_ns() - search->began) / (double)search->budget;
}

static int measure(struct search *search, const struct trial *trial, struct result *result,
		   struct ckptfs_error *err)
{
	struct progress *progress = search->bench->progress;

	TRY(bench_run(search->bench, trial, result, err));
	/* Makes the bar show how much of the time is spent. */
	progress->total =
		search->done_before + (uint64_t)((double)(progress->done - search->done_before) /
						 MIN(budget_spent(search), 1));
	return 0;
}

static bool same_settings(const struct engine_settings *a, const struct engine_settings *b)
{
	return a->io == b->io && a->request_size == b->request_size &&
	       a->queue_depth == b->queue_depth && a->threads == b->threads;
}

static bool was_tried(const struct search *search, const struct trial *trial)
{
	for (size_t i = 0; i < search->bench->results.count; i++) {
		const struct trial *old = &search->bench->results.items[i].trial;

		if (old->operation == OPERATION_READ &&
		    same_settings(&old->settings, &trial->settings))
			return true;
	}
	return false;
}

/* 1 if the trial is the new best. */
static int attempt(struct search *search, const struct trial *trial, struct ckptfs_error *err)
{
	struct result result;

	if (budget_spent(search) > SEARCH_SHARE || was_tried(search, trial))
		return 0;
	TRY(measure(search, trial, &result, err));
	if (speed_of(&result.total) < search->speed * WORTHWHILE)
		return 0;
	search->trial = result.trial;
	search->speed = speed_of(&result.total);
	return 1;
}

/* Tries the best settings with each one changed in turn; 1 if any change helped. */
static int climb(struct search *search, struct ckptfs_error *err)
{
	static const struct {
		size_t offset;
		uint32_t unit, max, factor;
	} knobs[] = {
		{ offsetof(struct engine_settings, threads), 1, 256, 2 },
		{ offsetof(struct engine_settings, request_size), 4 * KIB, 4 * MIB, 4 },
		{ offsetof(struct engine_settings, queue_depth), 1, 256, 4 },
	};
	int improved = 0;

	for (size_t i = 0; i < 2 * COUNT_OF(knobs); i++) {
		struct trial trial = search->trial;
		uint32_t *value = (uint32_t *)((char *)&trial.settings + knobs[i / 2].offset);
		uint32_t unit = knobs[i / 2].unit, factor = knobs[i / 2].factor;
		int rc;

		*value = i % 2 ? round_up(div_up(*value, factor), unit) :
				 MIN(*value * factor, knobs[i / 2].max);
		TRY(rc = attempt(search, &trial, err));
		improved |= rc;
	}
	return improved;
}

/* io=gds is only a candidate: a machine that cannot use it is no reason to stop. */
static int try_io_modes(struct search *search, struct ckptfs_error *err)
{
	static const enum io_mode modes[] = { IO_DIRECT, IO_BUFFERED, IO_GDS };

	for (size_t i = 0; i < COUNT_OF(modes); i++) {
		struct trial trial = search->trial;
		int rc;

		trial.settings.io = modes[i];
		if (modes[i] == IO_GDS && !bench_bytes(search->bench, OPERATION_UPLOAD))
			continue;
		rc = attempt(search, &trial, err);
		if (modes[i] != IO_GDS || (rc != -ENODEV && rc != -ENOTSUP))
			TRY(rc);
	}
	return 0;
}

/* Sizes the passes, so that slow storage gets as many trials as fast. */
static int calibrate(struct search *search, struct ckptfs_error *err)
{
	double seconds = (double)search->budget / NS_PER_S / PASSES_IN_BUDGET;
	struct result result;

	search->trial.limit = PROBE_BYTES;
	TRY(measure(search, &search->trial, &result, err));
	search->bench->results.count--;
	search->trial.limit =
		round_up((uint64_t)(speed_of(&result.total) * seconds) / search->bench->count + 1,
			 PROBE_BYTES);
	TRY(measure(search, &search->trial, &result, err));
	search->trial = result.trial;
	search->speed = speed_of(&result.total);
	return 0;
}

/* The winner of many noisy trials was partly lucky, so it meets the start again, turn by turn. */
static int confirm(struct search *search, struct tuning *tuning, struct ckptfs_error *err)
{
	struct speed sums[2] = { 0 };

	for (int i = 0; i < 2 * CONFIRM_ROUNDS && (i < 2 || i % 2 || budget_spent(search) < 0.9);
	     i++) {
		struct trial trial = search->trial;
		struct result result;

		trial.settings = i % 2 ? tuning->best : tuning->start;
		TRY(measure(search, &trial, &result, err));
		search->bench->results.count--;
		sums[i % 2].bytes += result.total.bytes;
		sums[i % 2].seconds += result.total.seconds;
	}
	tuning->start_speed = speed_of(&sums[0]);
	tuning->best_speed = speed_of(&sums[1]);
	if (tuning->best_speed < tuning->start_speed * WORTHWHILE) {
		tuning->best = tuning->start;
		tuning->best_speed = tuning->start_speed;
	}
	return 0;
}

/*
 * The processors' ceiling is the speed at which they would all be busy. A GPU load is judged by its
 * reads alone, since its threads may spin while they wait for uploads. Reading needs processors
 * too, so the disk gets the blame only if it is clearly the slowest.
 */
static int find_limit(struct search *search, struct tuning *tuning, struct ckptfs_error *err)
{
	struct trial trial = search->trial;
	double *ceilings = tuning->ceilings;
	struct result result, upload = { 0 };

	trial.settings = tuning->best;
	trial.operation = OPERATION_UPLOAD;
	TRY(measure(search, &trial, &upload, err));
	ceilings[LIMIT_PCIE] = speed_of(&upload.total);
	trial.operation = OPERATION_FETCH;
	TRY(measure(search, &trial, &result, err));
	ceilings[LIMIT_DISK] = speed_of(&result.total);
	trial.operation = OPERATION_READ;
	if (!upload.total.bytes)
		TRY(measure(search, &trial, &result, err));
	ceilings[LIMIT_CPU] =
		(double)result.total.bytes * search->bench->cpus / MAX(result.cpu_seconds, 1e-6);
	tuning->limit = upload.total.bytes && ceilings[LIMIT_PCIE] < ceilings[LIMIT_CPU] ?
				LIMIT_PCIE :
				LIMIT_CPU;
	if (ceilings[LIMIT_DISK] * DISK_MARGIN < ceilings[tuning->limit])
		tuning->limit = LIMIT_DISK;
	return 0;
}

int bench_tune(struct bench *bench, const struct trial *start, unsigned seconds,
	       struct tuning *tuning, struct ckptfs_error *err)
{
	struct search search = { bench, *start, .began = now_ns(), .budget = seconds * NS_PER_S,
				 .done_before = bench->progress->done };
	size_t shown;
	int improved;

	TRY(calibrate(&search, err));
	tuning->start = search.trial.settings;
	tuning->start_speed = tuning->best_speed = search.speed;
	TRY(try_io_modes(&search, err));
	do
		TRY(improved = climb(&search, err));
	while (improved);
	tuning->best = search.trial.settings;
	if (!same_settings(&tuning->best, &tuning->start))
		TRY(confirm(&search, tuning, err));
	shown = bench->results.count;
	TRY(find_limit(&search, tuning, err));
	bench->results.count = shown;
	return 0;
}
