/*
 * dcp.save writes the metadata last, so a data file that is newer is being overwritten or was
 * copied. A file that was created after the metadata was written is a copy. What remains in doubt
 * is a file whose life spans that moment, as it also does in a parallel download.
 */
#include "format/dcp_overwrite.h"

#include <fcntl.h>
#include <limits.h>

#define UNKNOWN INT64_MIN

struct evidence {
	int64_t written, born; /* the metadata's times */
	bool saved_here;       /* the metadata names this very folder */
	bool born_last;	       /* it is younger than every data file, as after a save */
	int64_t folder_changed;
};

static int64_t birth_of(const struct file *file)
{
	struct statx status;

	if (statx(AT_FDCWD, file->path, 0, STATX_BTIME, &status) ||
	    !(status.stx_mask & STATX_BTIME) || !status.stx_btime.tv_sec)
		return UNKNOWN;
	return status.stx_btime.tv_sec * (int64_t)NS_PER_S + status.stx_btime.tv_nsec;
}

/* checkpoint_id is a string, or a PosixPath made from the whole or from its parts. */
static int was_saved_in(const char *folder, const struct pickle *pickle, struct ckptfs_error *err)
{
	pickle_ref meta = pickle_field(pickle, pickle->root, "storage_meta");
	pickle_ref id = pickle_field(pickle, meta, "checkpoint_id");
	struct pickle_items parts = pickle_items(pickle, pickle_part(pickle, id, PICKLE_ARGS));
	CLEANUP(buf_free) struct buf path = { 0 };
	AUTO_FREE char *real = realpath(folder, NULL);

	if (!parts.count)
		parts = (struct pickle_items){ &id, 1 };
	for (size_t i = 0; i < parts.count && path.len < PATH_MAX; i++)
		buf_printf(&path, "%s%s", path.len > 1 ? "/" : "",
			   pickle_string(pickle, parts.at[i]) ?: "");
	TRY(buf_check(&path, err));
	if (path.len > 1 && path.data[path.len - 1] == '/')
		path.data[path.len - 1] = '\0';
	return path.len && (!strcmp(path.data, folder) || (real && !strcmp(path.data, real)));
}

static int gather(const char *folder, struct catalog_file *const *files, size_t count,
		  const struct pickle *metadata, struct evidence *seen, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf next = { 0 };
	int saved_here = was_saved_in(folder, metadata, err);
	struct stat status;

	TRY(saved_here);
	*seen = (struct evidence){ files[0]->file.id.mtime_ns, birth_of(&files[0]->file),
				   saved_here, true, UNKNOWN };
	for (size_t i = 1; i < count && seen->born_last; i++)
		seen->born_last = birth_of(&files[i]->file) < seen->born;
	/* A save changes the folder too, when it starts on the next metadata. */
	buf_printf(&next, "%s.tmp", files[0]->file.path);
	TRY(buf_check(&next, err));
	if (access(next.data, F_OK) && !stat(folder, &status))
		seen->folder_changed = file_id_of(&status).mtime_ns;
	return 0;
}

/* For a data file that is newer than the metadata. */
static bool is_overwritten(const struct evidence *seen, const struct file *data)
{
	int64_t born = birth_of(data), written = data->id.mtime_ns;

	if (born == UNKNOWN || seen->born == UNKNOWN)
		return seen->saved_here;
	/* A copy that keeps times, such as tar's, leaves each file written before it was born. */
	if (seen->written < seen->born)
		return written > born;
	if (born >= seen->written)
		return false;
	/* A download renames each file into place, or else starts on some after the metadata. */
	return seen->saved_here || (seen->folder_changed < written && seen->born_last);
}

int dcp_check_overwrite(const char *folder, struct catalog_file *const *files, size_t count,
			const struct pickle *metadata, struct ckptfs_error *err)
{
	struct evidence seen;
	bool gathered = false;

	for (size_t i = 1; i < count; i++) {
		const struct file *data = &files[i]->file;

		if (data->id.mtime_ns <= files[0]->file.id.mtime_ns)
			continue;
		if (!gathered)
			TRY(gather(folder, files, count, metadata, &seen, err));
		gathered = true;
		if (is_overwritten(&seen, data))
			return error_set(
				err, EINPROGRESS,
				"%s: written after %s: a save is overwriting this checkpoint, or "
				"died doing so. If it is only a finished copy, touch %s",
				data->path, file_name(&files[0]->file), files[0]->file.path);
	}
	return 0;
}
