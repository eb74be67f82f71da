#include "store/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <xxhash.h>

static int64_t nanoseconds(struct timespec time)
{
	return (int64_t)((uint64_t)time.tv_sec * NS_PER_S + (uint64_t)time.tv_nsec);
}

struct file_id file_id_of(const struct stat *status)
{
	return (struct file_id){ status->st_dev, status->st_ino, (uint64_t)status->st_size,
				 nanoseconds(status->st_mtim), nanoseconds(status->st_ctim) };
}

const char *file_name(const struct file *file)
{
	return basename(file->path);
}

static int changed(const struct file *file, struct ckptfs_error *err)
{
	return error_set(err, ESTALE, "%s: changed after the checkpoint was opened", file->path);
}

int file_failed(const struct file *file, int code, struct ckptfs_error *err)
{
	if (code == ENOENT || code == ENOTDIR || code == ESTALE)
		return changed(file, err);
	return error_set(err, code, "%s: %s", file->path, strerror(code));
}

void file_expect(struct io *io, const struct file_range *ranges, size_t count)
{
	for (size_t first = 0, next; first < count; first = next) {
		const struct backend *backend = ranges[first].file->backend;

		for (next = first + 1; next < count && ranges[next].file->backend == backend;)
			next++;
		backend->expect(io, ranges + first, next - first);
	}
}

/* ---- Files behind descriptors ---- */

int file_open_path(const char *path)
{
	/* O_NONBLOCK, in case the path names a FIFO; io_uring would honour it, so it goes again. */
	int fd = (int)TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));

	if (fd >= 0)
		fcntl(fd, F_SETFL, 0);
	return fd;
}

static int open_place(const struct file *file)
{
	AUTO_FREE char *place = file->backend->place ? file->backend->place(file->path) : NULL;

	return file->backend->place && !place ? -1 : file_open_path(place ?: file->path);
}

static int is_in_fuse(int fd)
{
	struct statfs filesystem;

	return fstatfs(fd, &filesystem) ? -errno : filesystem.f_type == FUSE_SUPER_MAGIC;
}

int mount_identify(int fd, struct ckptfs_ioc_version *version)
{
	int rc = is_in_fuse(fd);

	return rc <= 0 ? rc :
			 !ioctl(fd, CKPTFS_IOC_VERSION, version) &&
				 version->signature == CKPTFS_IOC_SIGNATURE;
}

/*
 * A bucket mounted through FUSE numbers its inodes anew whenever the kernel has forgotten them. So
 * there a file is known by its path, which a `device` of 0 stands for.
 */
int file_identify(struct file *file, struct ckptfs_error *err)
{
	AUTO_CLOSE int fd = open_place(file);
	struct stat status;
	int kept;

	if (fd < 0 || fstat(fd, &status))
		return error_set(err, errno, "%s: %m", file->path);
	if (!S_ISREG(status.st_mode))
		return error_set(err, EBADMSG, "%s: not a regular file", file->path);
	file->id = file_id_of(&status);
	if (!major(status.st_dev) && is_in_fuse(fd) > 0 &&
	    mount_identify(fd, &(struct ckptfs_ioc_version){ 0 }) == 0) {
		file->id.device = 0;
		file->id.inode = XXH3_64bits(file->path, strlen(file->path));
	}
	kept = fd;
	fd = -1;
	return kept;
}

static bool is_unchanged(const struct file *file, const struct stat *status)
{
	struct file_id now = file_id_of(status);

	if (!file->id.device) {
		now.device = 0;
		now.inode = file->id.inode;
	}
	return !memcmp(&now, &file->id, sizeof(now));
}

bool file_is_same(const struct file *file, const struct stat *status)
{
	if (!file->id.device)
		return is_unchanged(file, status);
	return status->st_dev == file->id.device && status->st_ino == file->id.inode;
}

int file_check_fd(const struct file *file, int fd, struct ckptfs_error *err)
{
	struct stat status;

	if (fstat(fd, &status))
		return file_failed(file, errno, err);
	return is_unchanged(file, &status) ? 0 : changed(file, err);
}

int file_check_place(const struct file *file, struct ckptfs_error *err)
{
	AUTO_FREE char *place = file->backend->place ? file->backend->place(file->path) : NULL;
	struct stat status;

	if (stat(place ?: file->path, &status))
		return file_failed(file, errno, err);
	return is_unchanged(file, &status) ? 0 : changed(file, err);
}

int file_open(const struct file *file, struct ckptfs_error *err)
{
	int fd, rc;

	if (!file->backend->is_local)
		return error_set(err, ENOTSUP,
				 "%s: a remote file is not in the page cache; mount it",
				 file->path);
	fd = open_place(file);
	rc = fd < 0 ? file_failed(file, errno, err) : file_check_fd(file, fd, err);
	if (rc == 0)
		return fd;
	closep(&fd);
	return rc;
}

int file_evict(const struct file *file, struct ckptfs_error *err)
{
	AUTO_CLOSE int fd = file_open(file, err);

	TRY(fd);
	fdatasync(fd); /* dirty pages would stay */
	posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
	return 0;
}
