/*
 * dcp.save writes the metadata last, so a data file that is newer is being overwritten or was
 * copied. A file that was created after the metadata was written is a copy, unless it changed long
 * after it was copied. What remains in doubt is a file whose life spans that moment, as it also
 * does in a parallel download.
 */
#include "format/overwrite.h"

#include <fcntl.h>
#include <limits.h>
#include <math.h>

#include "format/folder.h"

#define UNKNOWN INT64_MIN
#define TICK_S 0.01 /* the coarsest step of the clock that stamps files */
/* What a copy is allowed: a pause, a pace this far below its best, and with no best, this pace. */
#define STALL_S 30.0
#define SLOWDOWN 20.0
#define SLOW_COPY_BYTES_PER_S 10e6
#define SMALL_COPY_S 1.0 /* what writing a config in one go is allowed */

/* Whether the metadata names its folder: no, by a relative path, or by an absolute one. */
enum saved { SAVED_ELSEWHERE, SAVED_PERHAPS_HERE, SAVED_HERE };

struct evidence {
	int64_t written, born; /* the metadata's times */
	enum saved saved;
	bool born_last; /* it is younger than every data file, as after a save */
	int64_t folder_changed;
	int64_t landed;	 /* when the metadata got its name, which changed the folder too */
	double quickest; /* seconds to write the largest data file at the best pace of any */
};

static int64_t birth_of(const struct file *file)
{
	struct statx status;

	if (statx(AT_FDCWD, file->path, 0, STATX_BTIME, &status) ||
	    !(status.stx_mask & STATX_BTIME) || !status.stx_btime.tv_sec)
		return UNKNOWN;
	return status.stx_btime.tv_sec * (int64_t)NS_PER_S + status.stx_btime.tv_nsec;
}

static double seconds_between(int64_t from, int64_t to)
{
	return ((double)to - (double)from) / NS_PER_S;
}

static enum saved place_of(const char *id, const char *folder)
{
	size_t len = strlen(folder);

	if (id[0] == '/')
		return strcmp(id, folder) ? SAVED_ELSEWHERE : SAVED_HERE;
	while (!strncmp(id, "./", 2) || !strncmp(id, "../", 3))
		id = strchr(id, '/') + 1;
	if (!id[0] || strlen(id) >= len || !has_suffix(folder, id))
		return SAVED_ELSEWHERE;
	return folder[len - strlen(id) - 1] == '/' ? SAVED_PERHAPS_HERE : SAVED_ELSEWHERE;
}

/* Yields an enum saved. checkpoint_id is a string, or a PosixPath of the whole or of parts. */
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
	if (!path.len)
		return SAVED_ELSEWHERE;
	return (int)(place_of(path.data, folder) ?: place_of(path.data, real ?: folder));
}

static int gather(const char *folder, struct catalog_file *const *files, size_t count,
		  const struct pickle *metadata, struct evidence *seen, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf next = { 0 };
	int saved = was_saved_in(folder, metadata, err);
	uint64_t largest = 0;
	struct stat status;

	TRY(saved);
	*seen = (struct evidence){ .written = files[0]->file.id.mtime_ns,
				   .born = birth_of(&files[0]->file),
				   .saved = (enum saved)saved,
				   .born_last = true,
				   .folder_changed = UNKNOWN,
				   .landed = files[0]->file.id.ctime_ns,
				   .quickest = INFINITY };
	for (size_t i = 1; i < count; i++)
		largest = MAX(largest, files[i]->file.id.size);
	for (size_t i = 1; i < count && seen->born != UNKNOWN; i++) {
		const struct file *data = &files[i]->file;
		int64_t born = birth_of(data);
		double seconds = seconds_between(born, data->id.mtime_ns);

		seen->born_last = seen->born_last && born < seen->born;
		if (data->id.size && seconds >= 0)
			seen->quickest = MIN(seen->quickest, (seconds + TICK_S) * (double)largest /
								     (double)data->id.size);
	}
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

	/* If no file was created after the metadata, this one is older or was copied next. */
	if (born == UNKNOWN || seen->born == UNKNOWN)
		return seen->saved == SAVED_HERE ||
		       (seen->folder_changed <= seen->landed &&
			seconds_between(seen->landed, written) >
				STALL_S + (double)data->id.size / SLOW_COPY_BYTES_PER_S);
	/* A copy that keeps times, such as tar's, leaves each file written before it was born. */
	if (seen->written < seen->born)
		return written > born;
	if (seen->folder_changed < written &&
	    seconds_between(born, written) > STALL_S + SLOWDOWN * seen->quickest)
		return true;
	if (born >= seen->written)
		return false;
	if (seen->saved == SAVED_HERE)
		return true;
	/* A download renames each file into place, or else starts on some after the metadata. */
	return seen->born_last &&
	       (seen->folder_changed < written ||
		(seen->saved == SAVED_PERHAPS_HERE && data->id.ctime_ns == written));
}

static int refuse(const struct file *data, const struct file *metadata, struct ckptfs_error *err)
{
	return error_set(
		err, EINPROGRESS,
		"%s: written after %s: a save is overwriting this checkpoint, or died doing "
		"so. If it is only a finished copy, touch %s",
		data->path, file_name(metadata), metadata->path);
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
			return refuse(data, &files[0]->file, err);
	}
	return 0;
}

/*
 * save_pretrained rewrites config.json in place, replaces the shards in order, and ends with the
 * index. The shards' own times tell nothing: safetensors renames a new file over each, as a
 * download does, and a download that is resumed rewrites one in place. But neither rewrites the
 * config.
 */
int shards_check_overwrite(const struct catalog *catalog, struct ckptfs_error *err)
{
	struct catalog_file *const *files = catalog->files.items;
	const struct file *index = &files[0]->file, *first = &files[catalog->files.count > 1]->file;
	int64_t old = MAX(index->id.mtime_ns, files[catalog->files.count - 1]->file.id.mtime_ns);
	AUTO_FREE char *path = path_join(catalog->path, "config.json");
	struct stat status;
	int64_t born, written;

	if (!path)
		return error_no_memory(err);
	/* A link leads into a hub's cache, whose files come from any revision at any time. */
	if (first->id.mtime_ns <= old || lstat(path, &status) || !S_ISREG(status.st_mode))
		return 0;
	born = birth_of(&(struct file){ .path = path });
	written = file_id_of(&status).mtime_ns;
	if (born != UNKNOWN && seconds_between(born, written) > SMALL_COPY_S && old < written &&
	    written <= first->id.mtime_ns)
		return refuse(first, index, err);
	return 0;
}
