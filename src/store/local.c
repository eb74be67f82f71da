#include "store/local.h"

#include <fcntl.h>

#include "base/gate.h"
#include "gpu/cufile.h"

/* Whether the engine reads it, and no daemon has decided how already. */
static bool is_tuned(const struct io *io)
{
	return io->policy.settings && !io->file->backend->is_mount;
}

/*
 * By default the page cache is bypassed unless it is the only cache that the next load would find
 * (there is no daemon), or may hold the bytes unseen. Then it is used, if the checkpoint fits.
 */
static bool wants_direct(const struct io *io)
{
	const struct io_policy *policy = &io->policy;

	if (!is_tuned(io) || policy->settings->io == IO_BUFFERED)
		return false;
	return policy->settings->io != IO_AUTO || !policy->fits ||
	       (policy->has_cache && !io->residency.hidden);
}

/* Makes `file` the open one, with a descriptor that is known to be its own. */
static void adopt(struct io *io, const struct file *file, int fd)
{
	const struct engine_settings *settings = io->policy.settings;

	io->file = file;
	io->backend = file->backend;
	io->fd = fd;
	io->fd_direct = io->cufile_tried = false;
	if (is_tuned(io) && (settings->io == IO_AUTO || settings->io == IO_BUFFERED))
		residency_open(&io->residency, io->fd, io->file->id.size);
	io->direct = wants_direct(io);
	/* The plan knows what comes next; the kernel's guesses would read other ranks' parts. */
	if (settings)
		posix_fadvise(io->fd, 0, 0, POSIX_FADV_RANDOM);
}

int local_find(struct file *file, struct io *io, struct ckptfs_error *err)
{
	int fd = file_identify(file, err);

	TRY(fd);
	adopt(io, file, fd);
	return 0;
}

int local_open(struct io *io, struct ckptfs_error *err)
{
	int fd = file_open(io->file, err);

	TRY(fd);
	adopt(io, io->file, fd);
	return 0;
}

void local_close(struct io *io)
{
	cufile_close(TAKE(io->cufile));
	residency_close(&io->residency);
	close(io->fd);
}

int local_check(struct io *io, struct ckptfs_error *err)
{
	/* NFS would otherwise answer from a cache that may be a minute old. open() refreshes it. */
	statx(io->fd, "", AT_EMPTY_PATH | AT_STATX_FORCE_SYNC,
	      STATX_SIZE | STATX_MTIME | STATX_CTIME, &(struct statx){ 0 });
	return file_check_fd(io->file, io->fd, err);
}

void local_drop_resident(struct io *io, uint64_t base, struct pages *pages)
{
	residency_remove(&io->residency, base, pages);
	io->direct = io->direct && wants_direct(io);
}

static void set_direct(struct io *io, bool direct)
{
	if (direct != io->fd_direct && !fcntl(io->fd, F_SETFL, direct ? O_DIRECT : 0))
		io->fd_direct = direct;
	if (direct && !io->fd_direct)
		io->direct = false;
}

static void count_read(struct io *io, uint64_t bytes, bool cold)
{
	if (!is_tuned(io))
		bytes = 0;
	io_count(io, io->fd_direct ? PATH_DIRECT : PATH_BUFFERED, cold ? bytes : 0,
		 cold ? 0 : bytes);
}

/* A read in a mount fails with only an errno, but the daemon can tell the story. */
static int read_failed(const struct io *io, int code, struct ckptfs_error *err)
{
	struct ckptfs_ioc_result result = { 0 };

	if (io->file->backend->is_mount && ioctl(io->fd, CKPTFS_IOC_EXPLAIN, &result) &&
	    result.message[0])
		return error_set(err, errno, "%.*s", (int)sizeof(result.message), result.message);
	return file_failed(io->file, code, err);
}

/* Reads until `needed` bytes have come. With O_DIRECT the parts may ask for more, past the end. */
static int read_fully(struct io *io, uint64_t offset, struct iovec *parts, int count,
		      uint64_t needed, struct ckptfs_error *err)
{
	for (uint64_t end = offset + needed; offset < end;) {
		ssize_t got = TEMP_FAILURE_RETRY(preadv(io->fd, parts, count, (off_t)offset));

		if (got < 0 && errno == EINVAL && io->fd_direct && io->direct) {
			io->direct = false;
			set_direct(io, false);
			continue;
		}
		if (got <= 0)
			return read_failed(io, got ? errno : ESTALE, err);
		offset += (uint64_t)got;
		for (; count > 1 && (size_t)got >= parts->iov_len; parts++, count--)
			got -= (ssize_t)parts->iov_len;
		parts->iov_base = (char *)parts->iov_base + got;
		parts->iov_len -= (size_t)got;
	}
	return 0;
}

int local_peek(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err)
{
	set_direct(io, false);
	return read_fully(io, offset, &(struct iovec){ to, len }, 1, len, err);
}

int local_scatter(struct io *io, uint64_t offset, struct iovec *parts, int count, bool cold,
		  struct ckptfs_error *err)
{
	uint64_t bytes = 0;

	for (int i = 0; i < count; i++)
		bytes += parts[i].iov_len;
	if (cold && io->policy.sweeps)
		residency_load_huge(&io->residency, offset, bytes);
	set_direct(io, false);
	count_read(io, bytes, cold);
	io_count(io, PATH_PREAD, 0, 0);
	return read_fully(io, offset, parts, count, bytes, err);
}

int local_read_to_gpu(struct io *io, uint64_t offset, struct gpu *gpu, uint64_t address,
		      uint64_t length, struct ckptfs_error *err)
{
	if (!is_tuned(io))
		return 0;
	set_direct(io, io->direct);
	if (!io->cufile_tried)
		TRY(cufile_open(gpu, io->fd, &io->cufile, err));
	io->cufile_tried = true;
	if (!io->cufile || !cufile_read(io->cufile, gpu, address, length, offset))
		return 0;
	io_count(io, PATH_CUFILE | (cufile_is_real(io->cufile) ? PATH_GDS : 0), length, 0);
	return 1;
}

/* Direct reads are cut at multiples of the request size in the file, as its stripes are. */
static int cut_queue(struct io *io, struct ckptfs_error *err)
{
	uint64_t most = io->policy.settings->request_size;
	size_t given = io->queue.count;

	for (size_t i = 0; i < given; i++) {
		for (struct span rest = io->queue.items[i], *part; rest.length;) {
			part = ARRAY_PUSH(&io->queue);
			if (!part)
				return error_no_memory(err);
			*part = rest;
			part->length = MIN(rest.length, most - rest.offset % most);
			rest.offset += part->length;
			rest.length -= part->length;
			rest.data += part->length;
		}
	}
	io->queue.count -= given;
	memmove(io->queue.items, io->queue.items + given, io->queue.count * sizeof(struct span));
	return 0;
}

int local_read(struct io *io, struct ckptfs_error *err)
{
	unsigned depth = is_tuned(io) ? io->policy.settings->queue_depth : 1;
	uint64_t bytes = 0;

	if (io->direct)
		TRY(cut_queue(io, err));

	struct span *spans = io->queue.items;
	size_t count = io->queue.count;

	THROUGH_GATE(io->policy.gate);
	set_direct(io, io->direct);
	for (size_t i = 0; i < count; i++) {
		bytes += io_bytes_in_file(io, spans[i].offset, spans[i].length);
		if (!io->direct && io->policy.sweeps)
			residency_load_huge(&io->residency, spans[i].offset, spans[i].length);
		if (i && depth > 1 && !io->direct)
			posix_fadvise(io->fd, (off_t)spans[i].offset, (off_t)spans[i].length,
				      POSIX_FADV_WILLNEED);
	}
	if (io->direct && count > 1 && depth > 1 &&
	    ring_read(&io->ring, depth, io->fd, io->file->id.size, spans, count))
		io_count(io, PATH_URING, 0, 0);
	for (const struct span *span = spans; span < spans + count; span++) {
		if (!span->length)
			continue;
		io_count(io, PATH_PREAD, 0, 0);
		TRY(read_fully(io, span->offset, &(struct iovec){ span->data, span->length }, 1,
			       io_bytes_in_file(io, span->offset, span->length), err));
	}
	count_read(io, bytes, true);
	return 0;
}

void local_expect(struct io *io, const struct file_range *ranges, size_t count)
{
	for (const struct file_range *range = ranges; range < ranges + count; range++)
		if (range->length && io_open(io, range->file, NULL) == 0)
			posix_fadvise(io->fd, (off_t)range->offset, (off_t)range->length,
				      POSIX_FADV_WILLNEED);
}

const struct backend backend_mount = { DESCRIPTOR_CALLS, .is_mount = true };
const struct backend backend_far_mount = { DESCRIPTOR_CALLS, .is_mount = true, .is_far = true };
