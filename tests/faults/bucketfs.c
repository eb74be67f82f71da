/*
 * Shows a folder as programs that mount a bucket do. Inode numbers come from a counter, locks stay
 * in one mount, and folders have a constant time and cannot be renamed. A file is written once,
 * from front to back.
 *
 * Usage: bucketfs FOLDER MOUNTPOINT [no-rename] [failing-close]
 */
#define FUSE_USE_VERSION 31

#include <dirent.h>
#include <fuse.h>
#include <stdio.h>

#include "base/util.h"

static int root;
static bool no_rename, failing_close;

static const char *relative(const char *path)
{
	return path[1] ? path + 1 : ".";
}

static int result(ssize_t value)
{
	return value < 0 ? -errno : (int)value;
}

static int get_status(const char *path, struct stat *status, struct fuse_file_info *file)
{
	TRY(result(file ? fstat((int)file->fh, status) : fstatat(root, relative(path), status, 0)));
	if (S_ISDIR(status->st_mode))
		status->st_mtim = (struct timespec){ .tv_sec = 946684800 };
	status->st_ctim = status->st_mtim;
	return 0;
}

static int list(const char *path, void *out, fuse_fill_dir_t fill, off_t offset,
		struct fuse_file_info *file, enum fuse_readdir_flags flags)
{
	DIR *folder = fdopendir(openat(root, relative(path), O_RDONLY));

	(void)offset, (void)file, (void)flags;
	if (!folder)
		return -ENOENT;
	for (const struct dirent *entry; (entry = readdir(folder));)
		fill(out, entry->d_name, NULL, 0, 0);
	return result(closedir(folder));
}

static int create(const char *path, mode_t mode, struct fuse_file_info *file)
{
	int fd = openat(root, relative(path), file->flags & ~O_DIRECT, mode);

	file->fh = (uint64_t)fd;
	return MIN(result(fd), 0);
}

static int open_file(const char *path, struct fuse_file_info *file)
{
	return file->flags & O_ACCMODE ? -EPERM : create(path, 0, file);
}

static int read_file(const char *path, char *to, size_t len, off_t offset,
		     struct fuse_file_info *file)
{
	(void)path;
	return result(pread((int)file->fh, to, len, offset));
}

static int write_file(const char *path, const char *from, size_t len, off_t offset,
		      struct fuse_file_info *file)
{
	(void)path;
	if (offset != lseek((int)file->fh, 0, SEEK_CUR))
		return -EINVAL;
	return result(write((int)file->fh, from, len));
}

/* This is when the upload would happen. */
static int flush(const char *path, struct fuse_file_info *file)
{
	(void)path;
	if (!failing_close || !(fcntl((int)file->fh, F_GETFL) & O_ACCMODE))
		return 0;
	return result(ftruncate((int)file->fh, 0)) ?: -EIO;
}

static int release(const char *path, struct fuse_file_info *file)
{
	(void)path;
	return result(close((int)file->fh));
}

static int remove_file(const char *path)
{
	return result(unlinkat(root, relative(path), 0));
}

static int make_folder(const char *path, mode_t mode)
{
	return result(mkdirat(root, relative(path), mode));
}

static int remove_folder(const char *path)
{
	return result(unlinkat(root, relative(path), AT_REMOVEDIR));
}

static int move(const char *from, const char *to, unsigned flags)
{
	struct stat status;

	TRY(get_status(from, &status, NULL));
	if (no_rename || flags || S_ISDIR(status.st_mode))
		return no_rename ? -ENOSYS : -ENOTSUP;
	return result(renameat(root, relative(from), root, relative(to)));
}

static void *start(struct fuse_conn_info *connection, struct fuse_config *config)
{
	(void)connection;
	config->hard_remove = 1;
	config->entry_timeout = config->attr_timeout = 0;
	return NULL;
}

int main(int argc, char **argv)
{
	static const struct fuse_operations operations = {
		.init = start,
		.getattr = get_status,
		.readdir = list,
		.create = create,
		.open = open_file,
		.read = read_file,
		.write = write_file,
		.flush = flush,
		.release = release,
		.unlink = remove_file,
		.mkdir = make_folder,
		.rmdir = remove_folder,
		.rename = move,
	};

	if (argc < 3 || (root = open(argv[1], O_RDONLY)) < 0)
		return 2;
	for (int i = 3; i < argc; i++) {
		no_rename |= !strcmp(argv[i], "no-rename");
		failing_close |= !strcmp(argv[i], "failing-close");
	}

	char *arguments[] = { argv[0], (char[]){ "-f" }, (char[]){ "-s" }, argv[2], NULL };

	return fuse_main(4, arguments, &operations, NULL);
}
