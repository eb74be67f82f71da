/* slowfs FOLDER MICROSECONDS POINT: shows a folder read-only, and delays each request to it. */
#define FUSE_USE_VERSION 312

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int root;
static useconds_t delay;

/* Waits, and gives the path relative to the folder. */
static const char *arrive(const char *path)
{
	if (delay)
		usleep(delay);
	return path[1] ? path + 1 : ".";
}

static int slow_getattr(const char *path, struct stat *status, struct fuse_file_info *info)
{
	(void)info;
	return fstatat(root, arrive(path), status, 0) ? -errno : 0;
}

static int slow_readdir(const char *path, void *list, fuse_fill_dir_t add, off_t offset,
			struct fuse_file_info *info, enum fuse_readdir_flags flags)
{
	DIR *folder = fdopendir(openat(root, arrive(path), O_RDONLY | O_DIRECTORY));

	(void)offset, (void)info, (void)flags;
	if (!folder)
		return -errno;
	for (const struct dirent *entry; (entry = readdir(folder));)
		add(list, entry->d_name, NULL, 0, 0);
	return closedir(folder);
}

static int slow_open(const char *path, struct fuse_file_info *info)
{
	int fd = openat(root, arrive(path), O_RDONLY);

	info->fh = (uint64_t)fd;
	info->keep_cache = info->noflush = 1;
	return fd < 0 ? -errno : 0;
}

/* Splices, so that the filesystem itself takes as little processor time as it can. */
static int slow_read(const char *path, struct fuse_bufvec **out, size_t size, off_t offset,
		     struct fuse_file_info *info)
{
	arrive(path);
	*out = malloc(sizeof(**out));
	if (!*out)
		return -ENOMEM;
	**out = FUSE_BUFVEC_INIT(size);
	(*out)->buf[0].flags = FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK;
	(*out)->buf[0].fd = (int)info->fh;
	(*out)->buf[0].pos = offset;
	return 0;
}

static int slow_release(const char *path, struct fuse_file_info *info)
{
	(void)path;
	return close((int)info->fh);
}

/* Like a network filesystem, it takes many requests at once. */
static void *slow_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
	connection->max_background = connection->congestion_threshold = 256;
	connection->want |= connection->capable & FUSE_CAP_SPLICE_WRITE;
	config->attr_timeout = config->entry_timeout = 3;
	return NULL;
}

int main(int argc, char **argv)
{
	static const struct fuse_operations operations = {
		.getattr = slow_getattr,
		.readdir = slow_readdir,
		.open = slow_open,
		.read_buf = slow_read,
		.release = slow_release,
		.init = slow_init,
	};

	if (argc != 4) {
		fputs("usage: slowfs FOLDER MICROSECONDS POINT\n", stderr);
		return 2;
	}
	root = open(argv[1], O_RDONLY | O_DIRECTORY);
	if (root < 0) {
		perror(argv[1]);
		return 2;
	}
	delay = (useconds_t)strtoul(argv[2], NULL, 10);

	char *arguments[] = { argv[0], "-f", "-oro,max_threads=256,max_idle_threads=256", argv[3] };

	return fuse_main(4, arguments, &operations, NULL);
}
