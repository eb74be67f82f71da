#include "store/file.h"

#include <fcntl.h>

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

static int compare(const struct file *file, const struct stat *status, struct ckptfs_error *err)
{
	struct file_id now = file_id_of(status);

	return memcmp(&now, &file->id, sizeof(now)) ? changed(file, err) : 0;
}

static int check_status(const struct file *file, int fd, struct ckptfs_error *err)
{
	struct stat status;

	return fstat(fd, &status) ? file_failed(file, errno, err) : compare(file, &status, err);
}

int file_check(const struct file *file, int fd, struct ckptfs_error *err)
{
	/* NFS would otherwise answer from a cache that may be a minute old. open() refreshes it
	 * too. */
	statx(fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC, STATX_SIZE | STATX_MTIME | STATX_CTIME,
	      &(struct statx){ 0 });
	return check_status(file, fd, err);
}

int file_check_path(const struct file *file, struct ckptfs_error *err)
{
	struct stat status;

	return stat(file->path, &status) ? file_failed(file, errno, err) :
					   compare(file, &status, err);
}

int file_open_path(const char *path)
{
	/* O_NONBLOCK, in case the path names a FIFO; io_uring would honour it, so it goes again. */
	int fd = (int)TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));

	if (fd >= 0)
		fcntl(fd, F_SETFL, 0);
	return fd;
}

int file_open(const struct file *file, struct ckptfs_error *err)
{
	int fd = file_open_path(file->path);
	int rc = fd < 0 ? file_failed(file, errno, err) : check_status(file, fd, err);

	if (rc == 0)
		return fd;
	closep(&fd);
	return rc;
}

int file_read(const struct file *file, int fd, void *to, size_t len, uint64_t offset,
	      struct ckptfs_error *err)
{
	for (size_t done = 0; done < len;) {
		ssize_t got = TEMP_FAILURE_RETRY(
			pread(fd, (char *)to + done, len - done, (off_t)(offset + done)));

		if (got <= 0)
			return file_failed(file, got ? errno : ESTALE, err);
		done += (size_t)got;
	}
	return 0;
}

static int read_file(const struct source *source, void *to, size_t len, uint64_t offset,
		     struct ckptfs_error *err)
{
	return file_read(source->data, source->fd, to, len, offset, err);
}

static int read_memory(const struct source *source, void *to, size_t len, uint64_t offset,
		       struct ckptfs_error *err)
{
	(void)err;
	memcpy(to, (const char *)source->data + offset, len);
	return 0;
}

struct source source_of_file(const struct file *file, int fd)
{
	return (struct source){ file->path, file->id.size, read_file, file, fd };
}

struct source source_of_memory(const char *name, const void *data, size_t size)
{
	return (struct source){ name, size, read_memory, data, -1 };
}

int source_read(const struct source *source, void *to, size_t len, uint64_t offset,
		struct ckptfs_error *err)
{
	if (offset > source->size || len > source->size - offset)
		return error_set(err, EBADMSG,
				 "%s: truncated: it has %" PRIu64
				 " bytes, but %zu are needed at %" PRIu64,
				 source->name, source->size, len, offset);
	return len ? source->read(source, to, len, offset, err) : 0;
}
