#include "write/output.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/workers.h"
#include "store/net/upload.h"
#include "store/path.h"
#include "write/needed.h"
#include "write/temporary.h"

static int failed(const struct output *out, struct ckptfs_error *err)
{
	return error_set(err, errno, "%s: %m", out->path);
}

static const char *last_component(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

/* 1 if made and locked; 0 if another process swept it away before the lock was taken. */
static int try_create(struct output *out, const char *parent, mode_t mode, struct ckptfs_error *err)
{
	struct temp_name hidden;
	const char *name;
	struct stat status;

	closep(&out->fd);
	out->fd = -1;
	free(TAKE(out->temp));
	if (temp_name_new(out->parent_fd, &hidden))
		return failed(out, err);
	if (asprintf(&out->temp, "%s/%s", parent,
		     out->in_place ? last_component(out->path) : hidden.text) < 0) {
		out->temp = NULL;
		return error_no_memory(err);
	}
	name = last_component(out->temp);
	if (out->is_folder && mkdirat(out->parent_fd, name, mode))
		return failed(out, err);
	out->fd = openat(out->parent_fd, name,
			 O_CLOEXEC | (out->is_folder ? O_DIRECTORY : O_WRONLY | O_CREAT | O_EXCL),
			 mode);
	if (out->fd < 0)
		return out->is_folder && errno == ENOENT ? 0 : failed(out, err);
	(void)TEMP_FAILURE_RETRY(flock(out->fd, LOCK_EX));
	return !fstatat(out->parent_fd, name, &status, 0) || errno != ENOENT;
}

DEFINE_CLEANUP(DIR, closedir)

static bool is_empty_folder(const char *path)
{
	CLEANUP(closedirp) DIR *folder = opendir(path);

	for (const struct dirent *entry; folder && (entry = readdir(folder));)
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			return false;
	return folder != NULL;
}

static bool is_in_use(const char *folder, const struct stat *status)
{
	struct statx details;
	struct stat current;

	return (!stat(".", &current) && current.st_dev == status->st_dev &&
		current.st_ino == status->st_ino) ||
	       (!statx(AT_FDCWD, folder, 0, 0, &details) &&
		details.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

static int refuse_filled(const struct output *out, struct ckptfs_error *err)
{
	return error_set(err, EEXIST, "%s: exists and is not an empty folder", out->path);
}

static int refuse_irregular(const struct output *out, int code, struct ckptfs_error *err)
{
	return error_set(err, code, "%s: exists and is not a regular file", out->path);
}

/* Refuses at the start what the rename would refuse at the end, and devices such as /dev/null. */
static int check_replaced(const struct output *out, const struct stat *old,
			  struct ckptfs_error *err)
{
	if (out->is_folder && !is_empty_folder(out->path))
		return refuse_filled(out, err);
	if (out->is_folder && is_in_use(out->path, old))
		return error_set(
			err, EBUSY,
			"%s: is a mount point or the current folder; name a new folder in it",
			out->path);
	if (!out->is_folder && !S_ISREG(old->st_mode))
		return refuse_irregular(out, S_ISDIR(old->st_mode) ? EISDIR : EEXIST, err);
	return 0;
}

/* What replaces a file is open to nobody who could not use the old one. */
static void inherit_access(int fd, const struct stat *old)
{
	bool same_group = !fchown(fd, old->st_uid, old->st_gid) || !fchown(fd, -1, old->st_gid);

	fchmod(fd, old->st_mode & (same_group ? 0777 : 0707));
}

/* Another user's named pipe could be a trap, in a folder that both may write. */
static bool is_own_pipe(const char *path, const struct stat *status)
{
	struct statfs filesystem;

	return S_ISFIFO(status->st_mode) &&
	       (status->st_uid == geteuid() ||
		(!statfs(path, &filesystem) && filesystem.f_type == PIPEFS_MAGIC));
}

static int open_pipe(struct output *out, struct ckptfs_error *err)
{
	out->is_pipe = out->sequential = true;
	out->fd = open(out->path, O_WRONLY | O_CLOEXEC);
	return out->fd < 0 ? failed(out, err) : 0;
}

/* A key that is also a folder could not be read. One who may write need not be able to list. */
static int check_place_in_bucket(const struct output *out, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };
	ONE_LOOK;
	int rc = path_list(out->path, 1, &names, err);

	if (rc < 0 && rc != -ENOENT && rc != -EACCES && rc != -ENOTDIR)
		return rc;
	if (out->is_folder && (rc < 0 ? path_exists(out->path) : names.count > 0))
		return refuse_filled(out, err);
	return rc >= 0 && !out->is_folder ? refuse_irregular(out, EISDIR, err) : 0;
}

static int check_bucket(void *out, size_t index, struct ckptfs_error *err)
{
	return index ? refuse_if_needed(((const struct output *)out)->path, err) :
		       check_place_in_bucket(out, err);
}

/* Each check waits for the server, so they go side by side. */
static int check_in_bucket(struct output *out, struct ckptfs_error *err)
{
	unsigned checks = out->is_folder ? 1 : 2;
	struct workers *workers = workers_new(checks);
	int rc = workers ? workers_for(workers, checks, checks, check_bucket, out, NULL, err) :
			   error_no_memory(err);

	workers_free(workers);
	return rc;
}

static int begin_upload(struct output *out, const char *url, bool is_folder,
			struct ckptfs_error *err)
{
	*out = (struct output){
		.fd = -1, .parent_fd = -1, .sequential = true, .is_folder = is_folder
	};
	TRY(path_check_writable(url, err));
	TRY(path_clean(url, &out->path, err));
	TRY(check_in_bucket(out, err));
	out->upload = upload_new();
	if (!out->upload)
		return error_no_memory(err);
	return is_folder ? 0 : upload_add(out->upload, out->path, 0, &out->upload_file, err);
}

static int create(struct output *out, const char *path, bool is_folder, mode_t mode,
		  struct ckptfs_error *err)
{
	/* A folder cannot be renamed over a link to one. */
	AUTO_FREE char *copy = (is_folder ? realpath(path, NULL) : NULL) ?: strdup(path);
	struct statfs filesystem;
	const char *parent;
	struct stat old;
	bool replaces;
	int made = 0;

	*out = (struct output){ copy ? strdup(copy) : NULL, .fd = -1, .parent_fd = -1,
				.is_folder = is_folder };
	if (!copy || !out->path)
		return error_no_memory(err);
	for (size_t len = strlen(copy); is_folder && len > 1 && copy[len - 1] == '/'; len--)
		out->path[len - 1] = '\0';
	replaces = !stat(out->path, &old);
	if (replaces && !is_folder && is_own_pipe(out->path, &old))
		return open_pipe(out, err);
	if (replaces)
		TRY(check_replaced(out, &old, err));
	else if (errno != ENOENT || !*last_component(out->path))
		return failed(out, err);
	parent = dirname(copy);
	out->parent_fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (out->parent_fd < 0)
		return failed(out, err);
	out->sequential =
		!fstatfs(out->parent_fd, &filesystem) && filesystem.f_type == FUSE_SUPER_MAGIC;
	out->in_place = !replaces && strstr(parent, "/" TEMP_PREFIX);
	temp_sweep(out->parent_fd);
	while (!made)
		made = try_create(out, parent, replaces ? mode & 0700 : mode, err);
	TRY(made);
	if (replaces && mode & S_IROTH)
		inherit_access(out->fd, &old);
	return 0;
}

static int refuse_folders_name(const char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *clean = NULL;

	TRY(path_clean(path, &clean, err));
	return error_set(err, EISDIR, "%s%s: names a folder, and the output is a file", clean,
			 *last_component(clean) ? "/" : "");
}

int output_open_as(struct output *out, const char *path, bool direct, mode_t mode,
		   struct ckptfs_error *err)
{
	if (*path && !*last_component(path))
		return refuse_folders_name(path, err);
	if (path_is_url(path))
		return begin_upload(out, path, false, err);
	TRY(refuse_if_needed(path, err));
	TRY(create(out, path, false, mode, err));
	if (direct && !out->sequential)
		fcntl(out->fd, F_SETFL, O_DIRECT);
	return 0;
}

int output_open_folder(struct output *out, const char *path, struct ckptfs_error *err)
{
	return path_is_url(path) ? begin_upload(out, path, true, err) :
				   create(out, path, true, 0777, err);
}

int output_open_in(struct output *out, const struct output *folder, const char *name, bool direct,
		   struct audience readers, struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(folder->temp ?: folder->path, name);

	if (!path)
		return error_no_memory(err);
	if (!folder->upload)
		return output_open_as(out, path, direct, audience_new_mode(readers, path), err);
	*out = (struct output){ TAKE(path), .fd = -1, .parent_fd = -1, .sequential = true };
	TRY(upload_add(folder->upload, out->path, temp_turn(last_component(out->path)),
		       &out->upload_file, err));
	output_require(out, NULL);
	return 0;
}

int output_add_subfolder(const struct output *folder, const char *name, struct ckptfs_error *err)
{
	if (folder->upload || !mkdirat(folder->fd, name, 0777))
		return 0;
	return error_set(err, errno, "%s/%s: %m", folder->path, name);
}

void output_require(const struct output *out, const struct file *old)
{
	if (out->upload_file && (!old || *old->tag))
		upload_require(out->upload_file, old ? old->tag : "");
}

int output_reserve(const struct output *out, uint64_t size, struct ckptfs_error *err)
{
	int rc;

	if (out->upload_file)
		upload_reserve(out->upload_file, size);
	if (out->sequential || !TEMP_FAILURE_RETRY(fallocate(out->fd, 0, 0, (off_t)size)) ||
	    (errno != ENOSPC && errno != EDQUOT && errno != EFBIG))
		return 0;
	rc = failed(out, err);
	/* The part that was allocated would keep the disk full for everyone. */
	return ftruncate(out->fd, 0) ? failed(out, err) : rc;
}

int output_write(const struct output *out, const void *data, size_t len, uint64_t offset,
		 struct ckptfs_error *err)
{
	bool refused = false;

	if (out->upload_file)
		return upload_write(out->upload_file, data, len, offset, err);
	for (size_t done = 0; done < len;) {
		const char *rest = (const char *)data + done;
		ssize_t put = TEMP_FAILURE_RETRY(
			out->is_pipe ? write(out->fd, rest, len - done) :
				       pwrite(out->fd, rest, len - done, (off_t)(offset + done)));

		if (put > 0) {
			done += (size_t)put;
		} else if (put < 0 && errno == EINVAL && !refused) {
			refused = true;
			fcntl(out->fd, F_SETFL, 0);
		} else {
			errno = put ? errno : ENOSPC;
			return failed(out, err);
		}
	}
	return 0;
}

/* Some filesystems cannot sync a folder, and say so with EINVAL. */
static bool synced(int fd, bool is_folder)
{
	return !TEMP_FAILURE_RETRY(fsync(fd)) || (is_folder && errno == EINVAL);
}

static bool has_size(const struct output *out, uint64_t size)
{
	struct stat status;

	return (out->sequential && !fstat(out->fd, &status) && (uint64_t)status.st_size == size) ||
	       !TEMP_FAILURE_RETRY(ftruncate(out->fd, (off_t)size));
}

/* A mounted bucket may upload, and fail, only at close. Closing a duplicate keeps the lock. */
static bool flushed(int fd)
{
	int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	return copy >= 0 && !close(copy);
}

int output_publish(struct output *out, uint64_t size, struct ckptfs_error *err)
{
	if (out->upload_file)
		TRY(upload_end(out->upload_file, size, err));
	if (out->upload)
		return upload_publish(out->upload, err);
	if (out->is_pipe || out->upload_file)
		return 0;
	if ((!out->is_folder && !has_size(out, size)) || !synced(out->fd, out->is_folder) ||
	    !flushed(out->fd) ||
	    (!out->in_place &&
	     temp_move(out->parent_fd, last_component(out->temp), last_component(out->path))))
		return failed(out, err);
	out->published = true;
	if (!synced(out->parent_fd, true))
		return error_set(err, errno, "%s: written, but its folder could not be synced: %m",
				 out->path);
	return 0;
}

void output_close(struct output *out)
{
	if (!out->path)
		return;
	if (out->upload)
		upload_free(out->upload);
	/* A network filesystem keeps an open file that is deleted, under another name. */
	closep(&out->fd);
	if (out->temp && !out->published)
		temp_remove(out->parent_fd, last_component(out->temp));
	closep(&out->parent_fd);
	free(out->path);
	free(out->temp);
	*out = (struct output){ 0 };
}
