/*
 * The daemon opens the file like any program, and hints at its pieces from several threads. The
 * bytes then come through ordinary reads, with all their checks. FUSE_NOTIFY_STORE would need no
 * open, but waits unkillably for pages that a read has locked, so a killed daemon would never end.
 */
#include "fs/prefill.h"

#include <fcntl.h>
#include <linux/mount.h>
#include <linux/openat2.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#define MAX_THREADS 8U	 /* more only wait for the lock on the file's pages */
#define HINT (128 * KIB) /* the kernel may cut a longer one short */
#define PIECE MIB

/* Storage is read only on demand, since the reader may want no more than a part. */
static bool comes_from_memory(const struct prefills *all, const struct prefill_order *order,
			      uint64_t filled)
{
	return all->engine->tally.disk - order->disk_before < (order->asked + filled) / 8;
}

/* Takes pieces from the reader's position to the end, and then from the start. */
static void *fill_pieces(void *arg)
{
	struct prefill *prefill = arg;
	const struct prefill_order *order = &prefill->order;
	uint64_t count = div_up(order->size, PIECE);

	for (uint64_t taken; !prefill->stopped && (taken = prefill->taken++) < count;) {
		uint64_t begin = (order->position / PIECE + taken) % count * PIECE;
		uint64_t end = MIN(begin + PIECE, order->size);
		char last;

		for (uint64_t at = begin; at < end; at += HINT)
			posix_fadvise(prefill->fd, (off_t)at, HINT, POSIX_FADV_WILLNEED);
		/* Waiting for each piece bounds the requests in flight. */
		if (pread(prefill->fd, &last, 1, (off_t)end - 1) != 1 ||
		    !comes_from_memory(prefill->all, order, taken * PIECE))
			prefill->stopped = true;
	}
	return NULL;
}

static int open_plainly(int folder, const char *path, uint64_t flags, uint64_t resolve)
{
	struct open_how how = { .flags = flags, .resolve = RESOLVE_NO_SYMLINKS | resolve };

	return (int)syscall(SYS_openat2, folder, path, &how, sizeof(how));
}

/* A private copy of the mount, which only root may make, does not keep the real one busy. */
static int open_root(const char *mountpoint)
{
	int root = open_plainly(AT_FDCWD, mountpoint, O_PATH, 0);
	int copy = (int)syscall(SYS_open_tree, root, "", OPEN_TREE_CLONE | AT_EMPTY_PATH);

	if (copy < 0)
		return root;
	close_range((unsigned)root, (unsigned)root, 0);
	return copy;
}

/* By now, the mount may have moved and the name may be that of a newer file. */
static bool open_file(struct prefill *prefill)
{
	int root = open_root(prefill->all->mountpoint);
	struct statx status;

	if (statx(root, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, 0, &status) ||
	    makedev(status.stx_dev_major, status.stx_dev_minor) != prefill->all->device)
		return false;
	prefill->fd = open_plainly(root, prefill->order.path, O_RDONLY, RESOLVE_NO_XDEV);
	return !statx(prefill->fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO, &status) &&
	       status.stx_ino == prefill->order.inode &&
	       !posix_fadvise(prefill->fd, 0, 0, POSIX_FADV_RANDOM);
}

static void fill_file(struct prefill *prefill)
{
	unsigned width = MIN(MAX(prefill->all->engine->cpus / 2, 2), MAX_THREADS), helpers = 0;
	pthread_t threads[MAX_THREADS];

	while (helpers + 1 < width && !thread_start(&threads[helpers], fill_pieces, prefill))
		helpers++;
	fill_pieces(prefill);
	while (helpers)
		pthread_join(threads[--helpers], NULL);
}

/* A core dump would wait for ever for a thread that waits for the daemon, so none is made. */
static void count_running(struct prefills *all, int change)
{
	LOCKED(&all->lock);

	if (!all->running)
		all->was_dumpable = prctl(PR_GET_DUMPABLE) == 1;
	all->running += change;
	prctl(PR_SET_DUMPABLE, (unsigned long)(all->was_dumpable && !all->running));
}

/*
 * These threads have descriptors of their own, and not the connection's. So if the daemon is killed
 * while they wait for it, the connection ends and frees them.
 */
static void *run_prefill(void *arg)
{
	struct prefill *prefill = arg;

	count_running(prefill->all, 1);
	prefill->opener = gettid();
	if (!close_range(0, ~0U, CLOSE_RANGE_UNSHARE)) {
		if (open_file(prefill))
			fill_file(prefill);
		close_range(0, ~0U, 0);
	}
	prefill->opener = 0;
	count_running(prefill->all, -1);
	prefill->ended = true;
	return NULL;
}

static void join(struct prefill *prefill)
{
	if (prefill->started)
		pthread_join(prefill->thread, NULL);
	prefill->started = false;
}

bool prefill_start(struct prefills *all, const struct prefill_order *order)
{
	LOCKED(&all->lock);
	struct prefill *vacant = NULL;

	if (all->closed || !comes_from_memory(all, order, 0) ||
	    order->size > engine_available_memory(all->engine) / 2)
		return false;
	for (struct prefill *it = all->slots; it < all->slots + MAX_PREFILLS; it++) {
		if (!it->started || it->ended)
			vacant = it;
		else if (it->order.inode == order->inode)
			return true;
	}
	if (!vacant)
		return true;
	join(vacant);
	vacant->all = all;
	vacant->order = *order;
	vacant->taken = 0;
	vacant->stopped = vacant->ended = false;
	vacant->started = !thread_start(&vacant->thread, run_prefill, vacant);
	return false;
}

void prefill_cancel(struct prefills *all, const void *reader)
{
	LOCKED(&all->lock);

	for (struct prefill *it = all->slots; it < all->slots + MAX_PREFILLS; it++)
		if (it->order.reader == reader)
			it->stopped = true;
}

bool prefills_include(const struct prefills *all, pid_t thread)
{
	for (const struct prefill *it = all->slots; it < all->slots + MAX_PREFILLS; it++)
		if (thread > 0 && it->opener == thread)
			return true;
	return false;
}

/* The lock is not held while waiting, since the reads that they wait for may take it. */
void prefills_close(struct prefills *all)
{
	pthread_mutex_lock(&all->lock);
	all->closed = true;
	pthread_mutex_unlock(&all->lock);
	for (struct prefill *it = all->slots; it < all->slots + MAX_PREFILLS; it++) {
		it->stopped = true;
		join(it);
	}
}
