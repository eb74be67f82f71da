/*
 * A time is a sign only where a single clock stamps all files, and only together with others that
 * tell a save from a copy. So nothing here applies to a bucket or a network filesystem.
 */
#include "format/overwrite.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include "format/folder.h"

#define UNKNOWN INT64_MAX
#define ZFS_MAGIC 0x2fc12fc1
#define BCACHEFS_MAGIC 0xca451a4e

static bool has_one_clock(const char *path)
{
	static const uint32_t local[] = { EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
					  F2FS_SUPER_MAGIC, TMPFS_MAGIC,     OVERLAYFS_SUPER_MAGIC,
					  ZFS_MAGIC,	    BCACHEFS_MAGIC };
	struct statfs filesystem;

	if (statfs(path, &filesystem))
		return false;
	for (size_t i = 0; i < COUNT_OF(local); i++)
		if ((uint32_t)filesystem.f_type == local[i])
			return true;
	return false;
}

static int64_t birth_of(const struct file *file)
{
	struct statx status;

	if (statx(AT_FDCWD, file->path, 0, STATX_BTIME, &status) ||
	    !(status.stx_mask & STATX_BTIME) || !status.stx_btime.tv_sec)
		return UNKNOWN;
	return status.stx_btime.tv_sec * (int64_t)NS_PER_S + status.stx_btime.tv_nsec;
}

/* Whether its time comes from a write here. One that a copy has set is not the change time. */
static bool was_written_after(const struct file *file, int64_t moment)
{
	return file->id.mtime_ns == file->id.ctime_ns && file->id.mtime_ns > moment;
}

static bool names_folder(const char *id, const char *folder)
{
	size_t len = strlen(folder);

	if (id[0] == '/')
		return !strcmp(id, folder);
	while (!strncmp(id, "./", 2) || !strncmp(id, "../", 3))
		id = strchr(id, '/') + 1;
	return id[0] && strlen(id) < len && has_suffix(folder, id) &&
	       folder[len - strlen(id) - 1] == '/';
}

/* 1 if checkpoint_id names the folder. It is a string, or a PosixPath of the whole or of parts. */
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
	return path.len &&
	       (names_folder(path.data, folder) || names_folder(path.data, real ?: folder));
}

static int refuse(const struct file *data, const struct file *metadata, struct ckptfs_error *err)
{
	return error_set(
		err, EINPROGRESS,
		"%s: written after %s: a save is overwriting this checkpoint, or died doing "
		"so. If you changed the file yourself, touch %s",
		data->path, file_name(metadata), metadata->path);
}

/* A download renames each file into place when it ends, which stamps the folder too. */
static int may_have_been_renamed(const char *folder, const struct file *data,
				 const struct file *metadata, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf next = { 0 };
	struct stat status;

	/* So does a save, when it starts on the next metadata. */
	buf_printf(&next, "%s.tmp", metadata->path);
	TRY(buf_check(&next, err));
	return access(next.data, F_OK) &&
	       (stat(folder, &status) || file_id_of(&status).mtime_ns >= data->id.mtime_ns);
}

/* dcp.save rewrites the data files in place, and creates the metadata when they are complete. */
int dcp_check_overwrite(const char *folder, struct catalog_file *const *files, size_t count,
			const struct pickle *pickle, struct ckptfs_error *err)
{
	const struct file *metadata = &files[0]->file, *late = NULL;
	bool was_rewritten = false;
	int64_t born;
	int rc;

	for (size_t i = 1; i < count; i++)
		if (was_written_after(&files[i]->file, metadata->id.mtime_ns) &&
		    (!late || files[i]->file.id.mtime_ns > late->id.mtime_ns))
			late = &files[i]->file;
	if (!late || path_is_url(folder) || !has_one_clock(late->path) ||
	    (born = birth_of(metadata)) == UNKNOWN)
		return 0;
	/* A copy that keeps times leaves every file written before it was born. */
	if (metadata->id.mtime_ns < born)
		return late->id.mtime_ns > birth_of(late) ? refuse(late, metadata, err) : 0;
	for (size_t i = 1; i < count; i++) {
		const struct file *data = &files[i]->file;
		int64_t birth = birth_of(data);

		if (birth > born)
			return 0;
		/* A copy begins its next file in the tick in which it began the small metadata. */
		was_rewritten |= birth < born && was_written_after(data, metadata->id.mtime_ns);
	}
	rc = was_rewritten ? was_saved_in(folder, pickle, err) : 0;
	if (rc <= 0)
		return rc;
	TRY(rc = may_have_been_renamed(folder, late, metadata, err));
	return rc ? 0 : refuse(late, metadata, err);
}

/*
 * save_pretrained rewrites config.json in place, renames a new file over each shard in order, and
 * ends with the index. A copy treats the config as it treats the shards.
 */
int shards_check_overwrite(const struct catalog *catalog, struct ckptfs_error *err)
{
	struct catalog_file *const *files = catalog->files.items;
	const struct file *index = &files[0]->file, *first = &files[catalog->files.count > 1]->file;
	const struct file *last = &files[catalog->files.count - 1]->file;
	int64_t old = MAX(index->id.mtime_ns, last->id.mtime_ns);
	AUTO_FREE char *path = path_join(catalog->path, "config.json");
	struct stat status;
	struct file config;

	if (!path)
		return error_no_memory(err);
	/* A link leads into a hub's cache, whose files come from any revision at any time. */
	if (first->id.mtime_ns <= old || path_is_url(path) || lstat(path, &status) ||
	    !S_ISREG(status.st_mode))
		return 0;
	config = (struct file){ .path = path, .id = file_id_of(&status) };
	if (has_one_clock(path) && was_written_after(&config, old) &&
	    birth_of(&config) <= MIN(birth_of(last), old) && birth_of(first) >= config.id.mtime_ns)
		return refuse(first, index, err);
	return 0;
}
