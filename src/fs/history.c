#include "fs/history.h"

#include <fcntl.h>
#include <xxhash.h>

/* Sums up a set of files by inode, size and mtime, which a chmod or a new link leaves alone. */
struct fingerprint {
	uint64_t hash;
	const struct file *newest;
};

static struct fingerprint fingerprint(const struct catalog *catalog, enum file_role role)
{
	struct fingerprint sum = { 0 };

	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct file *file = &catalog->files.items[i]->file;
		struct file_id id = file->id;

		if (catalog->files.items[i]->role != role)
			continue;
		id.ctime_ns = 0;
		sum.hash += XXH3_64bits(&id, sizeof(id));
		if (!sum.newest || id.mtime_ns > sum.newest->id.mtime_ns)
			sum.newest = file;
	}
	return sum;
}

/* Inode numbers are used again at once. */
static uint64_t identify_folder(const struct catalog *catalog)
{
	struct statx status = { 0 };

	statx(AT_FDCWD, catalog->path, 0, STATX_INO | STATX_BTIME, &status);
	return status.stx_ino + (uint64_t)status.stx_btime.tv_sec * NS_PER_S +
	       status.stx_btime.tv_nsec;
}

int history_check(const struct history *history, const struct catalog *catalog,
		  struct ckptfs_error *err)
{
	struct fingerprint data = fingerprint(catalog, FILE_DATA);
	struct fingerprint metadata = fingerprint(catalog, FILE_METADATA);

	if (!history->known || !data.newest || !metadata.newest || data.hash == history->data ||
	    identify_folder(catalog) != history->folder)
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
	struct file witness =
		metadata.newest ? *metadata.newest : (struct file){ catalog->path, { 0 } };

	witness.path = strdup(witness.path);
	if (!witness.path)
		return error_no_memory(err);
	history_free(history);
	*history = (struct history){ true,
				     catalog->generation,
				     identify_folder(catalog),
				     fingerprint(catalog, FILE_DATA).hash,
				     metadata.hash,
				     witness };
	return 0;
}

bool history_has_ended(const struct history *history)
{
	return file_check_path(&history->witness, NULL) == -ESTALE;
}

void history_free(struct history *history)
{
	free((char *)history->witness.path);
}
