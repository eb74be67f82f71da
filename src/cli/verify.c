/* ckptfs verify: read all of a checkpoint, or of a tree of them, and name what is damaged. */
#include "analyze/series.h"
#include "analyze/trainer.h"
#include "cli/bar.h"
#include "cli/command.h"
#include "engine/transfer.h"
#include "format/audit.h"
#include "format/folder.h"
#include "format/walk.h"

#define BATCH 4096 /* requests in one transfer */
#define MAX_SKIPPED_SHOWN 20
#define SAVER_NOTE "saver-????????????????.json" /* in each step of the Python package's Saver */

struct totals {
	struct engine *engine;
	size_t seen, damaged, unchecked;
	struct string_list gaps, doubts; /* of the folder that is visited next */
	/* What the walk passed over, and what was read as part of a checkpoint anyway. */
	struct string_list skipped, read;
};

static void totals_free(struct totals *totals)
{
	string_list_free(&totals->gaps);
	string_list_free(&totals->doubts);
	string_list_free(&totals->skipped);
	string_list_free(&totals->read);
}

/* A chunk of a tensor, or the bytes of a value or an asset. */
struct subject {
	const char *kind, *name;
	const struct chunk *chunk;
};

struct check {
	struct audit audit;
	const struct catalog *catalog;
	struct engine *engine;
	struct progress *progress;
	struct request requests[BATCH];
	struct subject subjects[BATCH];
	size_t count;
	_Atomic size_t faults;
	const char *last_name, *last_origin; /* a tensor is named once for each of its files */
};

static bool is_damage(int rc)
{
	return rc == -EBADMSG || rc == -EIO || rc == -EINPROGRESS;
}

static void say(const char *label, const char *text)
{
	if (isatty(STDERR_FILENO))
		fputs("\r\033[K", stderr);
	printf("%s: %s\n", label, text);
}

static void say_of(const char *label, const char *path, const char *why)
{
	struct ckptfs_error text;

	error_format(&text, 0, "%s: %s", path, why);
	say(label, text.message);
}

/* Empties the list, and returns how long it was. */
static size_t say_all(const char *label, struct string_list *texts)
{
	size_t count = texts->count;

	for (size_t i = 0; i < count; i++)
		say(label, texts->items[i]);
	string_list_free(texts);
	*texts = (struct string_list){ 0 };
	return count;
}

static void report(struct audit *audit, const struct ckptfs_error *fault)
{
	say("damaged", fault->message);
	((struct check *)audit)->faults++;
}

static void blame(struct check *check, size_t index, struct ckptfs_error *fault)
{
	const struct subject *subject = &check->subjects[index];

	if (subject->name == check->last_name && subject->chunk->origin == check->last_origin)
		return;
	check->last_name = subject->name;
	check->last_origin = subject->chunk->origin;
	/* What reads bytes knows only the file. Locating a chunk names its tensor, as a daemon
	 * does. */
	if (subject->chunk->layout &&
	    !(check->catalog->mount_generation && check->requests[index].tensor->name_len))
		error_format_prefix(fault, "%s '%s'", subject->kind, subject->name);
	report(&check->audit, fault);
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

		check->subjects[check->count] = (struct subject){ kind, name, chunk };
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
			report(&check->audit, err);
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
	TRY(read_requests(check, 0, check->count, err));
	check->audit.progress = progress;
	return audit_run(&check->audit, err);
}

/* Notes its files as the walk would spell them. A mount's folder is all views of what was read. */
static int note_read(struct totals *totals, const struct catalog *catalog, const char *path,
		     struct ckptfs_error *err)
{
	const char *own = strrchr(catalog->path, '/') + 1;
	size_t len = strlen(catalog->path), given = strlen(path);

	if (table_get(&catalog->file_paths, catalog->path, len) && has_suffix(path, own)) {
		len -= strlen(own);
		given -= strlen(own);
	} else {
		len++;
	}
	for (size_t i = 0; i < catalog->files.count; i++) {
		const char *file = catalog->files.items[i]->file.path;
		CLEANUP(buf_free) struct buf spelled = { 0 };

		if (strncmp(file, catalog->path, len - 1) != 0 || file[len - 1] != '/')
			continue;
		buf_printf(&spelled, "%.*s%s%s", (int)given, path,
			   given && path[given - 1] != '/' ? "/" : "",
			   catalog->mount_generation ? "" : file + len);
		TRY(buf_check(&spelled, err));
		TRY(names_add(&totals->read, spelled.data, err));
	}
	return 0;
}

static void say_limits(const struct check *check, const char *path)
{
	const struct catalog *catalog = check->catalog;

	if (catalog->mount_generation && strcmp(catalog->format, format_pack.name) != 0)
		say_of("unchecked", path,
		       "a mount shows no checksums of its source, so verify that instead");
	else if (!catalog->mount_generation && !format_of(catalog)->verify)
		say_of("unchecked", path,
		       "its format has no checksums, so a changed value would not show");
	else if (check->audit.found_bare)
		say_of("unchecked", path,
		       "some or all of it was saved without checksums, so a changed value would not show");
}

static int check_checkpoint(struct totals *totals, struct check *check, const char *path,
			    struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	int rc = format_open(path, NULL, NULL, &catalog, err);

	/* Which of its folder's files are its own is then unknown. */
	if (rc < 0)
		return path_join_to(&totals->read, path, "", err) ?: rc;
	TRY(note_read(totals, catalog, path, err));
	TRY(audit_watch(catalog, err));
	check->catalog = check->audit.catalog = catalog;
	check->audit.width = engine_width(check->engine, catalog);
	TRY(cli_run_task("verifying", read_everything, check, err));
	say_limits(check, path);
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
	check->audit = (struct audit){ .workers = check->engine->workers, .damaged = report };
	rc = check_checkpoint(totals, check, path, err);
	if (cli_caught_signal())
		return error_set(err, ECANCELED, "cancelled");
	if (is_damage(rc)) {
		report(&check->audit, err);
	} else if (rc < 0) {
		fprintf(stderr, "ckptfs: %s\n", err->message);
		totals->unchecked++;
	}
	check->faults += say_all("damaged", &totals->gaps);
	say_all("unchecked", &totals->doubts);
	totals->damaged += check->faults > 0;
	if (check->faults || rc == 0)
		printf("%s: %s\n", shown.data, check->faults ? "FAILED" : "ok");
	fflush(stdout);
	return 0;
}

static int list(void *arg, const struct listing *folder, const struct string_list *members,
		struct ckptfs_error *err)
{
	struct totals *totals = arg;

	TRY(series_check(folder, members, &totals->gaps, &totals->doubts, err));
	TRY(trainer_check(folder, &totals->gaps, err));
	if (!members->count && say_all("damaged", &totals->gaps)) {
		struct ckptfs_error shown;

		error_format(&shown, 0, "%s", folder->path);
		say(shown.message, "FAILED");
		totals->seen++;
		totals->damaged++;
	}
	return 0;
}

static int skip(void *arg, const char *path, int code, struct ckptfs_error *err)
{
	struct totals *totals = arg;

	if (!code && glob_matches(SAVER_NOTE, basename(path)))
		return 0;
	if (!code)
		return names_add(&totals->skipped, path, err);
	say_of("skipped", path, strerror(code));
	/* A run deletes its old steps, and may leave a link to one. */
	if (code != ENOENT && code != ESTALE) {
		totals->seen++;
		totals->unchecked++;
	}
	return 0;
}

static int say_skipped(const struct totals *totals, struct ckptfs_error *err)
{
	CLEANUP(table_free) struct table read = { 0 };
	size_t count = 0;

	for (size_t i = 0; i < totals->read.count; i++)
		if (table_put(&read, totals->read.items[i], strlen(totals->read.items[i]),
			      totals) == -ENOMEM)
			return error_no_memory(err);
	for (size_t i = 0; i < totals->skipped.count; i++) {
		const char *path = totals->skipped.items[i];

		if (!table_get(&read, path, strlen(path)) &&
		    !table_get(&read, path, (size_t)(basename(path) - path)) &&
		    count++ < MAX_SKIPPED_SHOWN)
			say_of("skipped", path, "not part of a checkpoint");
	}
	if (count > MAX_SKIPPED_SHOWN)
		printf("skipped: %zu more\n", count - MAX_SKIPPED_SHOWN);
	return 0;
}

static int run(const struct args *args, struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;
	CLEANUP(totals_free) struct totals totals = { 0 };
	const char *path = args->operands[0];

	TRY(engine_new(&args->options->engine, 0, &engine, err));
	totals.engine = engine;
	TRY(walker_run(&(struct walker){ visit, list, skip, &totals }, path, err));
	if (!totals.seen)
		return error_set(err, ENODATA, "%s: not a checkpoint, and holds none", path);
	TRY(say_skipped(&totals, err));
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
		"its chunks cover its tensors, that no numbered file or file of a Trainer's step is\n"
		"missing, and every checksum. Names each damaged tensor and its file, and exits 1 if\n"
		"there is any. Also says what it could not check, and what it skipped.",
	.min_operands = 1,
	.max_operands = 1,
	.takes = TAKES_ENGINE_SETTINGS,
	.run = run,
};
