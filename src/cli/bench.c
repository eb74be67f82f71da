/* ckptfs bench: turns lists of settings into trials, and runs or tunes them. */
#include <limits.h>

#include "bench/report.h"
#include "catalog/build.h"
#include "cli/bar.h"
#include "cli/command.h"
#include "cli/print.h"
#include "view/columns.h"

#define DEFAULT_SIZE GIB
#define DEFAULT_LOOPS 3
#define DEFAULT_BUDGET_S 30
#define MAX_TRIALS 4096

struct session {
	struct bench bench;
	ARRAY(struct trial) trials; /* reads; the writes follow from them */
	uint64_t size, loops, budget;
	bool reads, writes, tunes;
	struct tuning tuning;
};

static void session_free(struct session *session)
{
	free(session->trials.items);
	free(session->bench.results.items);
}

/* ---- Arguments ---- */

/* Every value of a flag, given by repeating it or with commas. */
static int list_flag(const struct args *args, const char *name, struct string_list *list,
		     struct ckptfs_error *err)
{
	const char *value;

	for (size_t at = 0; (value = args_next(args, name, &at));) {
		AUTO_FREE char *copy = strdup(value);

		if (!copy)
			return error_no_memory(err);
		for (char *rest = copy; rest;)
			if (string_list_add(list, strsep(&rest, ",")))
				return error_no_memory(err);
	}
	return 0;
}

static int set_trial(struct trial *trial, const char *name, const char *value,
		     struct ckptfs_error *err)
{
	struct ckptfs_options options = { .engine = trial->settings };

	if (!strcmp(name, "overlap")) {
		trial->sequential = !strcmp(value, "no");
		if (!trial->sequential && strcmp(value, "yes") != 0)
			return error_set(err, EINVAL, "overlap: '%s' is neither yes nor no", value);
		return 0;
	}
	TRY(ckptfs_options_set(&options, name, value, err));
	trial->settings = options.engine;
	return 0;
}

/* Repeats the trials so far for each value of a flag. */
static int multiply_trials(struct session *session, const struct args *args, const char *name,
			   struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list values = { 0 };
	size_t count = session->trials.count;

	TRY(list_flag(args, name, &values, err));
	if (count * values.count > MAX_TRIALS)
		return error_set(err, EINVAL, "more than %d combinations of settings", MAX_TRIALS);
	for (size_t i = 0; i < count * values.count; i++) {
		if (i >= count && !ARRAY_PUSH(&session->trials))
			return error_no_memory(err);
		session->trials.items[i] = session->trials.items[i % count];
		TRY(set_trial(&session->trials.items[i], name, values.items[i / count], err));
	}
	return 0;
}

/* One path goes with every device, and one device with every path; otherwise they pair up. */
static int pair_targets(struct bench *bench, const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list devices = { 0 };
	size_t paths = (size_t)args->count;

	TRY(list_flag(args, "device", &devices, err));
	if (paths > 1 && devices.count > 1 && paths != devices.count)
		return error_set(err, EINVAL, "%zu paths do not pair up with %zu devices", paths,
				 devices.count);
	if (MAX(paths, devices.count) > BENCH_MAX_TARGETS)
		return error_set(err, EINVAL, "more than %d paths or devices", BENCH_MAX_TARGETS);
	for (; bench->count < MAX(paths, devices.count); bench->count++) {
		struct target *target = &bench->targets[bench->count];

		*target = (struct target){ args->operands[bench->count % paths],
					   .device = DEVICE_CPU };
		if (devices.count)
			TRY(parse_device(devices.items[bench->count % devices.count],
					 &target->device, err));
	}
	return 0;
}

static int parse_session(struct session *session, const struct args *args, struct ckptfs_error *err)
{
	static const char *const lists[] = { "overlap", "threads", "queue_depth", "block_size",
					     "io" };
	const char *size = args_flag(args, "size"), *loops = args_flag(args, "loops");
	const char *budget = args_flag(args, "budget");
	bool read = args_flag(args, "read"), write = args_flag(args, "write");

	session->tunes = args_flag(args, "tune");
	session->reads = read || !write;
	session->writes = write || (!read && !session->tunes);
	session->bench.validate = args_flag(args, "validate");
	session->loops = session->tunes ? 1 : DEFAULT_LOOPS;
	if (size)
		TRY(parse_size("size", size, IO_ALIGN, MAX_TENSOR_BYTES, &session->size, err));
	if (loops)
		TRY(parse_number("loops", loops, 1, BENCH_MAX_LOOPS, &session->loops, err));
	if (budget)
		TRY(parse_number("budget", budget, 1, 86400, &session->budget, err));
	if (!ARRAY_PUSH(&session->trials))
		return error_no_memory(err);
	session->trials.items[0] =
		(struct trial){ .settings.io = IO_DIRECT, .loops = (unsigned)session->loops };
	for (size_t i = 0; i < COUNT_OF(lists); i++)
		TRY(multiply_trials(session, args, lists[i], err));
	if (session->tunes &&
	    (session->trials.count > 1 || write || session->trials.items[0].sequential))
		return error_set(
			err, EINVAL,
			"--tune searches overlapped reads, from one value of each setting");
	if (budget && !session->tunes)
		return error_set(err, EINVAL, "--budget needs --tune");
	return pair_targets(&session->bench, args, err);
}

/* ---- Running ---- */

/* Writes have no queue, so trials that differ only in its depth share one. */
static bool has_own_write(const struct session *session, size_t index)
{
	const struct trial *trials = session->trials.items;

	return session->writes &&
	       trials[index].settings.queue_depth == trials[0].settings.queue_depth;
}

static int run_trials(struct session *session, struct ckptfs_error *err)
{
	struct bench *bench = &session->bench;
	uint64_t written = bench_bytes(bench, OPERATION_WRITE);
	uint64_t read = session->reads ? bench_bytes(bench, OPERATION_READ) : 0;

	if (!read && !written)
		return error_set(err, EINVAL, "%s: a file is only read; --write needs a folder",
				 bench->targets[0].path);
	for (size_t i = 0; i < session->trials.count; i++)
		bench->progress->total +=
			session->loops * (read + (has_own_write(session, i) ? written : 0));
	if (!session->writes) {
		bench->progress->total += written;
		TRY(bench_run(bench, &(struct trial){ OPERATION_WRITE, .loops = 1 }, NULL, err));
		bench->results.count = 0;
	}
	if (session->tunes)
		return bench_tune(bench, session->trials.items, (unsigned)session->budget,
				  &session->tuning, err);
	for (size_t i = 0; i < session->trials.count; i++) {
		struct trial trial = session->trials.items[i];

		trial.operation = OPERATION_WRITE;
		if (has_own_write(session, i))
			TRY(bench_run(bench, &trial, NULL, err));
	}
	for (size_t i = 0; session->reads && i < session->trials.count; i++)
		TRY(bench_run(bench, &session->trials.items[i], NULL, err));
	return 0;
}

static int run_session(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct session *session = arg;
	int rc;

	session->bench.progress = progress;
	rc = bench_open(&session->bench, session->size, err);
	if (rc == 0)
		rc = run_trials(session, err);
	bench_close(&session->bench);
	return rc;
}

static int run_bench(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(session_free)
	struct session session = { .size = DEFAULT_SIZE, .budget = DEFAULT_BUDGET_S };
	CLEANUP(buf_free) struct buf out = { 0 };
	const struct tuning *tuning;

	TRY(parse_session(&session, args, err));
	TRY(cli_run_task(session.tunes ? "tuning" : "measuring", run_session, &session, err));
	tuning = session.tunes ? &session.tuning : NULL;
	if (args_flag(args, "json"))
		report_json(&session.bench, tuning, &out);
	else
		TRY(report_text(&session.bench, tuning, columns_look_of(stdout), &out, err));
	return cli_print(&out, err);
}

const struct command command_bench = {
	.name = "bench",
	.operands = "PATH...",
	.summary = "measure storage, and find the best settings for it",
	.details =
		"Measures cold reads, and synced writes, with the engine that does loads. A file is\n"
		"only read. In a folder, a temporary file is written and removed. Several paths\n"
		"run at once. A LIST has values between commas, and every combination is tried.",
	.min_operands = 1,
	.max_operands = INT_MAX,
	.flags =
		(const struct flag[]){
			{ "size", 0, "SIZE", "bytes for each path; 1G by default" },
			{ "loops", 0, "N",
			  "runs of each test, of which the median counts; 3 by default" },
			{ "validate", 0, NULL, "compare memory with the file after each test" },
			{ "read", 0, NULL, "measure only reading" },
			{ "write", 0, NULL, "measure only writing" },
			{ "device", 0, "LIST", "cpu or cuda:N, for all paths or for each" },
			{ "io", 0, "LIST", "direct (the default), buffered, auto or gds" },
			{ "block_size", 0, "LIST", "the largest single request to storage" },
			{ "queue_depth", 0, "LIST",
			  "reads in flight for each thread; 1 submits them singly" },
			{ "threads", 0, "LIST", "threads for each path" },
			{ "overlap", 0, "LIST",
			  "yes, or no to end each round of requests before the next" },
			{ "tune", 0, NULL, "search for the settings that read fastest" },
			{ "budget", 0, "SECONDS", "the time for that search; 30 by default" },
			{ "json", 0, NULL, "print JSON" },
			{ 0 },
		},
	.run = run_bench,
};
