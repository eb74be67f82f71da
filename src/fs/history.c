#include "fs/history.h"

#include <ctype.h>
#include <fcntl.h>
#include <xxhash.h>

#include "store/path.h"

/* By inode, size and mtime, which a chmod or a new link leaves alone. */
static uint64_t identify_file(const struct file *file)
{
	struct file_id id = file->id;

	id.ctime_ns = 0;
	return XXH3_64bits(&id, sizeof(id));
}

/* Sums up a set of files. */
struct fingerprint {
	uint64_t hash;
	const struct file *newest;
};

static struct fingerprint fingerprint(const struct catalog *catalog, enum file_role role)
{
	struct fingerprint sum = { 0 };

	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct file *file = &catalog->files.items[i]->file;

		if (catalog->files.items[i]->role != role)
			continue;
		sum.hash += identify_file(file);
		if (!sum.newest || file->id.mtime_ns > sum.newest->id.mtime_ns)
			sum.newest = file;
	}
	return sum;
}

/* Inode numbers are used again at once. */
static uint64_t identify_folder(const struct catalog *catalog)
{
	struct statx status = { 0 };

	if (!path_is_url(catalog->path))
		statx(AT_FDCWD, catalog->path, 0, STATX_INO | STATX_BTIME, &status);
	return status.stx_ino + (uint64_t)status.stx_btime.tv_sec * NS_PER_S +
	       status.stx_btime.tv_nsec;
}

static bool differ_in_digits_only(const char *a, const char *b)
{
	for (;; a++, b++) {
		while (isdigit((unsigned char)*a))
			a++;
		while (isdigit((unsigned char)*b))
			b++;
		if (*a != *b || !*a)
			return *a == *b;
	}
}

static struct part part_of(const struct file *file)
{
	return (struct part){ XXH3_64bits(file->path, strlen(file->path)), identify_file(file) };
}

static int compare_parts(const void *a, const void *b)
{
	return COMPARE(((const struct part *)a)->name, ((const struct part *)b)->name);
}

/* Numbered files come from one save. Others that share a folder may well change one at a time. */
static int record_parts(struct history *history, const struct catalog *catalog,
			struct ckptfs_error *err)
{
	history->parts = calloc(catalog->files.count + 1, sizeof(*history->parts));
	if (!history->parts)
		return error_no_memory(err);
	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct catalog_file *entry = catalog->files.items[i];

		if (entry->role == FILE_METADATA &&
		    differ_in_digits_only(entry->file.path, history->witness.path))
			history->parts[history->part_count++] = part_of(&entry->file);
	}
	qsort(history->parts, history->part_count, sizeof(*history->parts), compare_parts);
	return 0;
}

static int check_parts(const struct history *history, const struct catalog *catalog,
		       struct ckptfs_error *err)
{
	const struct file *changed = NULL, *kept = NULL;

	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct file *file = &catalog->files.items[i]->file;
		struct part now = part_of(file);
		const struct part *then = bsearch(&now, history->parts, history->part_count,
						  sizeof(now), compare_parts);

		if (then)
			*(then->id == now.id ? &kept : &changed) = file;
	}
	if (!changed || !kept)
		return 0;
	return error_set(err, EINPROGRESS,
			 "%s: is being overwritten: %s has changed, and %s has to change too",
			 catalog->path, file_name(changed), file_name(kept));
}

int history_check(const struct history *history, const struct catalog *catalog,
		  struct ckptfs_error *err)
{
	struct fingerprint data = fingerprint(catalog, FILE_DATA);
	struct fingerprint metadata = fingerprint(catalog, FILE_METADATA);

	if (!history->known || identify_folder(catalog) != history->folder)
		return 0;
	TRY(check_parts(history, catalog, err));
	if (!data.newest || !metadata.newest || data.hash == history->data)
		return 0;
	/* New metadata is not enough: the save after it may have begun. */
	if (metadata.hash != history->metadata &&
	    metadata.newest->id.mtime_ns >= data.newest->id.mtime_ns)
		return 0;
	return error_set(
		err, EINPROGRESS,
		"%s: is being overwritten: its shards changed after %s, which has to change too",
		catalog->path, file_name(metadata.newest));
}

int history_record(struct history *history, const struct catalog *catalog, struct ckptfs_error *err)
{
	struct fingerprint metadata = fingerprint(catalog, FILE_METADATA);
	CLEANUP(history_free)
	struct history fresh = {
		.known = true,
		.generation = catalog->generation,
		.folder = identify_folder(catalog),
		.data = fingerprint(catalog, FILE_DATA).hash,
		.metadata = metadata.hash,
		.witness =
			metadata.newest ? *metadata.newest : (struct file){ .path = catalog->path },
	};

	fresh.witness.path = strdup(fresh.witness.path);
	if (!fresh.witness.path)
		return error_no_memory(err);
	TRY(record_parts(&fresh, catalog, err));
	history_free(history);
	*history = fresh;
	fresh = (struct history){ 0 };
	return 0;
}

bool history_has_ended(const struct history *history)
{
	return file_check_path(&history->witness, NULL) == -ESTALE;
}

void history_free(struct history *history)
{
	free((char *)history->witness.path);
	free(history->parts);
}
