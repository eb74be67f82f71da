/* ckptfs verify: read all of a checkpoint, or of a tree of them, and name what is damaged. */
#include "cli/cli.h"
#include "engine/transfer.h"
#include "format/format.h"

#define BATCH 4096 /* requests in one transfer */

struct totals {
	struct engine *engine;
	size_t seen, damaged, unchecked;
};

/* A chunk of a tensor, or the bytes of a value or an asset. */
struct subject {
	const char *kind, *name, *origin;
};

struct check {
	const struct catalog *catalog;
	struct engine *engine;
	struct progress *progress;
	struct request requests[BATCH];
	struct subject subjects[BATCH];
	size_t count, faults;
	const char *last_name, *last_origin; /* a tensor is named once for each of its files */
};

static bool is_damage(int rc)
{
	return rc == -EBADMSG || rc == -EIO || rc == -EINPROGRESS;
}

static void report(void *arg, const struct ckptfs_error *fault)
{
	struct check *check = arg;

	if (isatty(STDERR_FILENO))
		fputs("\r\033[K", stderr);
	printf("damaged: %s\n", fault->message);
	check->faults++;
}

static void blame(struct check *check, size_t index, struct ckptfs_error *fault)
{
	const struct subject *subject = &check->subjects[index];

	if (subject->name == check->last_name && subject->origin == check->last_origin)
		return;
	check->last_name = subject->name;
	check->last_origin = subject->origin;
	if (!strstr(fault->message, " tensor '"))
		error_format_prefix(fault, "%s '%s'", subject->kind, subject->name);
	report(check, fault);
}

/* A transfer stops at its first fault, so one that fails is halved until the culprits are alone. */
static int read_requests(struct check *check, size_t first, size_t count, struct ckptfs_error *err)
{
	const struct transfer transfer = { .engine = check->engine,
					   .catalog = check->catalog,
					   .requests = check->requests + first,
					   .count = count,
					   .discard = true,
					   .progress = check->progress };
	uint64_t done = check->progress->done;
	int rc = count ? transfer_run(&transfer, err) : 0;

	if (!is_damage(rc))
		return rc;
	if (count == 1) {
		blame(check, first, err);
		return 0;
	}
	check->progress->done = done;
	TRY(read_requests(check, first, count / 2, err));
	return read_requests(check, first + count / 2, count - count / 2, err);
}

static int add_tensor(struct check *check, const char *kind, const char *name,
		      const struct tensor *tensor, struct ckptfs_error *err)
{
	for (size_t i = 0; tensor && i < tensor->chunks.count; i++) {
		const struct chunk *chunk = &tensor->chunks.items[i];

		check->subjects[check->count] = (struct subject){ kind, name, chunk->origin };
		check->requests[check->count++] = (struct request){ .tensor = tensor,
								    .start = chunk->start,
								    .size = chunk->size };
		if (check->count == BATCH) {
			check->count = 0;
			TRY(read_requests(check, 0, BATCH, err));
		}
	}
	return 0;
}

static int read_everything(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct check *check = arg;
	const struct catalog *catalog = check->catalog;

	check->progress = progress;
	for (size_t i = 0; i < catalog->tensors.count; i++)
		progress->total += tensor_bytes(catalog->tensors.items[i]);
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		if (tensor->has_holes) {
			tensor_error(err, EBADMSG, catalog->path, tensor,
				     "some of its elements lie in no chunk");
			report(check, err);
		}
		TRY(add_tensor(check, "tensor", tensor->name, tensor, err));
	}
	for (size_t i = 0; i < catalog->values.count; i++) {
		const struct value *value = catalog->values.items[i];

		TRY(add_tensor(check, "value", value->name, value->text.stored, err));
		TRY(add_tensor(check, "value", value->name, value->blob.stored, err));
	}
	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];

		TRY(add_tensor(check, "asset", asset->name, asset->bytes.stored, err));
	}
	return read_requests(check, 0, check->count, err);
}

static int check_checkpoint(struct check *check, const char *path, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;

	TRY(format_open(path, NULL, NULL, &catalog, err));
	check->catalog = catalog;
	TRY(cli_run_task("verifying", read_everything, check, err));
	if (format_of(catalog)->verify)
		TRY(format_of(catalog)->verify(catalog, report, check, err));
	return catalog_check(catalog, err);
}

static int visit(void *arg, const char *path, struct ckptfs_error *err)
{
	AUTO_FREE struct check *check = calloc(1, sizeof(*check));
	CLEANUP(buf_free) struct buf shown = { 0 };
	struct totals *totals = arg;
	int rc;

	buf_add_printable(&shown, path, strlen(path));
	if (!check || shown.failed)
		return error_no_memory(err);
	totals->seen++;
	check->engine = totals->engine;
	rc = check_checkpoint(check, path, err);
	if (cli_caught_signal())
		return error_set(err, ECANCELED, "cancelled");
	if (is_damage(rc)) {
		report(check, err);
	} else if (rc < 0) {
		fprintf(stderr, "ckptfs: %s\n", err->message);
		totals->unchecked++;
	}
	totals->damaged += check->faults > 0;
	if (check->faults || rc == 0)
		printf("%s: %s\n", shown.data, check->faults ? "FAILED" : "ok");
	fflush(stdout);
	return 0;
}

static int run(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;
	struct totals totals = { 0 };
	const char *path = args->operands[0];

	TRY(engine_new(&args->options->engine, 0, &engine, err));
	totals.engine = engine;
	TRY(format_walk(path, visit, &totals, err));
	if (!totals.seen)
		return error_set(err, ENODATA, "%s: not a checkpoint, and holds none", path);
	if (totals.unchecked && !totals.damaged)
		return error_set(err, EIO, "%s: %zu of %zu checkpoints could not be checked", path,
				 totals.unchecked, totals.seen);
	return totals.damaged > 0;
}

const struct command command_verify = {
	.name = "verify",
	.operands = "SOURCE",
	.summary = "check structure, coverage and checksums",
	.details =
		"Reads all of a checkpoint, or of each one in a tree, and checks its structure, that\n"
		"its chunks cover its tensors, and every checksum that its format has. Safetensors\n"
		"files have none. Names each damaged tensor and its file, and exits 1 if there is any.",
	.min_operands = 1,
	.max_operands = 1,
	.takes = TAKES_ENGINE_SETTINGS,
	.run = run,
};
