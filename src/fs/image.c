#include "fs/image.h"

#include <linux/mount.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>

#include "base/memory.h"

/* Or a reader that goes back and forth among more files than fit would have each made anew. */
#define YIELD_ROOM_AFTER (10 * NS_PER_S)
#define CANCEL_CHECK_NS (NS_PER_S / 50)

/* The kernel refuses to have one file open both ways, so at most one of the counts is above 0. */
struct image {
	struct node *node;
	size_t passing, ordinary; /* open files */
	bool filling, unreadable;
	int fd;	     /* -1 until it is filled */
	int backing; /* only while it is passing, since a backing outlives the daemon */
	uint64_t used_at;
	LIST_ENTRY(image) link;
};

/* Unlike a memfd, a tmpfs of our own gets huge pages whatever the system's default is. */
static int mount_tmpfs(uint64_t limit)
{
	AUTO_CLOSE int setup = (int)syscall(SYS_fsopen, "tmpfs", FSOPEN_CLOEXEC);
	char size[24];

	snprintf(size, sizeof(size), "%" PRIu64, limit);
	if (setup < 0 || syscall(SYS_fsconfig, setup, FSCONFIG_SET_STRING, "size", size, 0) ||
	    syscall(SYS_fsconfig, setup, FSCONFIG_SET_STRING, "huge", "within_size", 0) ||
	    syscall(SYS_fsconfig, setup, FSCONFIG_CMD_CREATE, NULL, NULL, 0))
		return -1;
	return (int)syscall(SYS_fsmount, setup, FSMOUNT_CLOEXEC, 0);
}

static int new_file(int folder)
{
	return openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0400);
}

int images_start(struct images *all, struct fuse_session *session, struct nodes *nodes,
		 uint64_t limit, struct ckptfs_error *err)
{
	int folder = mount_tmpfs(limit);
	AUTO_CLOSE int trial = folder < 0 ? -1 : new_file(folder);
	int backing = trial < 0 ? -errno : passthrough_add(session, trial);

	if (backing < 0) {
		closep(&folder);
		return error_set(
			err, -backing,
			"passthrough: needs the host's root, and Linux 6.9 with FUSE passthrough and transparent huge pages: %s",
			strerror(-backing));
	}
	passthrough_remove(session, backing);
	all->session = session;
	all->nodes = nodes;
	all->folder = folder;
	all->limit = limit;
	return 0;
}

bool images_cover(const struct images *all, uint64_t size)
{
	return all->session && size >= HUGE_PAGE && size <= all->limit;
}

/* A mapping outlives the open file that made it. Only a file that nobody else has can be leased. */
static bool is_mapped(const struct image *image)
{
	if (fcntl(image->fd, F_SETLEASE, F_WRLCK))
		return errno == EAGAIN;
	fcntl(image->fd, F_SETLEASE, F_UNLCK);
	return false;
}

static void drop_if_idle(struct images *all, struct image *image, uint64_t idle_since)
{
	if (image->passing || image->ordinary || image->filling || image->used_at >= idle_since)
		return;
	if (image->fd >= 0 && is_mapped(image))
		return;
	closep(&image->fd);
	LIST_REMOVE(image, link);
	image->node->image = NULL;
	node_put(all->nodes, image->node, 1);
	free(image);
}

static void drop_idle(struct images *all, const struct site *site, uint64_t idle_since)
{
	for (struct image *image = LIST_FIRST(&all->all), *next; image; image = next) {
		next = LIST_NEXT(image, link);
		if (!site || image->node->site == site)
			drop_if_idle(all, image, idle_since);
	}
}

void images_drop(struct images *all, const struct site *site, uint64_t idle_since)
{
	LOCKED(&all->lock);

	drop_idle(all, site, idle_since);
}

uint64_t images_bytes(const struct images *all)
{
	struct statvfs space;

	if (!all->session || fstatvfs(all->folder, &space))
		return 0;
	return (space.f_blocks - space.f_bfree) * space.f_frsize;
}

static bool has_room(const struct images *all, uint64_t size)
{
	struct statvfs space;

	return !fstatvfs(all->folder, &space) && size <= space.f_bfree * space.f_frsize &&
	       size <= memory_status().available / 2;
}

/* Or files that are opened together would all count on the same room. */
static bool promise_room(struct images *all, uint64_t size)
{
	LOCKED(&all->lock);
	uint64_t now = now_ns();

	while (all->promised && !has_room(all, all->promised + size))
		pthread_cond_wait(&all->filled, &all->lock);
	if (!has_room(all, size))
		drop_idle(all, NULL, now - MIN(now, YIELD_ROOM_AFTER));
	if (!has_room(all, size))
		return false;
	all->promised += size;
	return true;
}

/* Its pages are allotted now, since a write to the mapping that found none would raise SIGBUS. */
static int allot(struct images *all, uint64_t size)
{
	int fd;

	if (!promise_room(all, size))
		return -1;
	fd = new_file(all->folder);
	if (fd >= 0 && (ftruncate(fd, (off_t)size) || fallocate(fd, 0, 0, (off_t)size))) {
		close(fd);
		fd = -1;
	}
	LOCKED(&all->lock);
	all->promised -= size;
	pthread_cond_broadcast(&all->filled);
	return fd;
}

/* Returns the descriptor; -ENOSPC and -ECANCELED say nothing about the file. */
static int make_file(struct images *all, const struct view *view, struct engine *engine,
		     struct progress *progress)
{
	uint64_t size = view_size(view);
	int fd = allot(all, size), rc = -ENOSPC;
	void *to = fd < 0 ? MAP_FAILED : mmap(NULL, size, PROT_WRITE, MAP_SHARED, fd, 0);
	struct ckptfs_error err;

	if (to != MAP_FAILED) {
		rc = view_read_whole(view, engine, to, progress, &err);
		munmap(to, size);
	}
	if (rc < 0)
		closep(&fd);
	return rc < 0 ? rc : fd;
}

/* Lets go of the lock meanwhile. */
static void fill(struct images *all, struct image *image, const struct view *view,
		 struct engine *engine, struct progress *progress)
{
	int fd;

	image->filling = true;
	pthread_mutex_unlock(&all->lock);
	fd = make_file(all, view, engine, progress);
	pthread_mutex_lock(&all->lock);
	image->fd = MAX(fd, -1);
	image->unreadable = fd < 0 && fd != -ENOSPC && fd != -ECANCELED;
	image->filling = false;
	pthread_cond_broadcast(&all->filled);
}

static void await_filling(struct images *all)
{
	struct timespec deadline = deadline_in(CANCEL_CHECK_NS);

	pthread_cond_clockwait(&all->filled, &all->lock, CLOCK_MONOTONIC, &deadline);
}

static struct image *find_image(struct images *all, struct node *node)
{
	if (node->image)
		return node->image;
	node->image = calloc(1, sizeof(*node->image));
	if (node->image) {
		node_hold(all->nodes, node);
		node->image->node = node;
		node->image->fd = -1;
		LIST_INSERT_HEAD(&all->all, node->image, link);
	}
	return node->image;
}

int image_open(struct images *all, struct node *node, const struct view *view,
	       struct engine *engine, struct progress *progress, struct image_use *out,
	       struct ckptfs_error *err)
{
	LOCKED(&all->lock);
	struct image *image;

	while (node->image && node->image->filling && !node->image->ordinary &&
	       !progress->cancelled)
		await_filling(all);
	image = find_image(all, node);
	if (!image)
		return error_no_memory(err);
	if (image->fd < 0 && !image->filling && !image->ordinary && !image->unreadable &&
	    !progress->cancelled)
		fill(all, image, view, engine, progress);
	if (image->fd >= 0 && !image->passing && !image->ordinary)
		image->backing = passthrough_add(all->session, image->fd);
	*out = (struct image_use){ image, image->ordinary ? 0 : MAX(image->backing, 0) };
	*(out->backing ? &image->passing : &image->ordinary) += 1;
	return 0;
}

void image_close(struct images *all, const struct image_use *use)
{
	struct image *image = use->image;

	if (!image)
		return;
	LOCKED(&all->lock);
	*(use->backing ? &image->passing : &image->ordinary) -= 1;
	if (use->backing && !image->passing)
		passthrough_remove(all->session, use->backing);
	image->used_at = now_ns();
}

void images_free(struct images *all)
{
	for (struct image *image = LIST_FIRST(&all->all), *next; image; image = next) {
		next = LIST_NEXT(image, link);
		closep(&image->fd);
		free(image);
	}
	if (all->session)
		close(all->folder);
}
