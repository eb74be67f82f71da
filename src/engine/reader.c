#include "engine/reader.h"

#include <fcntl.h>

#include "base/memory.h"
#include "gpu/cufile.h"

/* The largest gap that costs less to read than a further request does. */
#define COLD_GAP (64 * KIB)
#define WARM_GAP (8 * KIB)

void reader_close(struct reader *reader)
{
	if (reader->file) {
		cufile_close(TAKE(reader->cufile));
		residency_close(&reader->residency);
		close(reader->fd);
	}
	reader->file = NULL;
}

/*
 * By default the page cache is bypassed unless it is the only cache that the next load would find
 * (there is no daemon), or may hold the bytes unseen. Then it is used, if the checkpoint fits.
 */
static bool wants_direct(const struct reader *reader)
{
	const struct engine *engine = reader->engine;

	if (reader->in_mount || engine->settings.io == IO_BUFFERED)
		return false;
	return engine->settings.io != IO_AUTO || !reader->fits ||
	       (engine->flags & ENGINE_DAEMON && !reader->residency.hidden);
}

int reader_open(struct reader *reader, const struct file *file, struct ckptfs_error *err)
{
	enum io_mode io = reader->engine->settings.io;

	if (reader->file == file)
		return 0;
	reader_close(reader);
	reader->fd = file_open(file, err);
	TRY(reader->fd);
	reader->file = file;
	reader->fd_direct = reader->cufile_tried = false;
	if (!reader->in_mount && (io == IO_AUTO || io == IO_BUFFERED))
		residency_open(&reader->residency, reader->fd, file->id.size);
	reader->direct = wants_direct(reader);
	/* The plan knows what comes next; the kernel's guesses would read other ranks' parts. */
	posix_fadvise(reader->fd, 0, 0, POSIX_FADV_RANDOM);
	return 0;
}

int reader_check(struct reader *reader, struct ckptfs_error *err)
{
	return file_check(reader->file, reader->fd, err);
}

struct pages reader_cold_pages(struct reader *reader, uint64_t base, const struct pages *pages)
{
	struct pages cold = *pages;

	residency_remove(&reader->residency, base, &cold);
	reader->direct = reader->direct && wants_direct(reader);
	return cold;
}

static void set_direct(struct reader *reader, bool direct)
{
	if (direct != reader->fd_direct && !fcntl(reader->fd, F_SETFL, direct ? O_DIRECT : 0))
		reader->fd_direct = direct;
	if (direct && !reader->fd_direct)
		reader->direct = false;
}

static void count_read(struct reader *reader, uint64_t bytes, bool cold)
{
	reader->tally->paths |= reader->fd_direct ? PATH_DIRECT : PATH_BUFFERED;
	if (!reader->in_mount)
		*(cold ? &reader->tally->disk : &reader->tally->page_cache) += bytes;
}

static uint64_t bytes_in_file(const struct reader *reader, uint64_t offset, uint64_t length)
{
	return MIN(length, reader->file->id.size - MIN(offset, reader->file->id.size));
}

/* A read in a mount fails with only an errno, but the daemon can tell the story. */
static int read_failed(const struct reader *reader, int code, struct ckptfs_error *err)
{
	struct ckptfs_ioc_result result = { 0 };

	if (reader->in_mount && ioctl(reader->fd, CKPTFS_IOC_EXPLAIN, &result) && result.message[0])
		return error_set(err, errno, "%.*s", (int)sizeof(result.message), result.message);
	return file_failed(reader->file, code, err);
}

/* Reads until `needed` bytes have come. With O_DIRECT the parts may ask for more, past the end. */
static int read_fully(struct reader *reader, uint64_t offset, struct iovec *parts, int count,
		      uint64_t needed, struct ckptfs_error *err)
{
	reader->tally->paths |= PATH_PREAD;
	for (uint64_t end = offset + needed; offset < end;) {
		ssize_t got = TEMP_FAILURE_RETRY(preadv(reader->fd, parts, count, (off_t)offset));

		if (got < 0 && errno == EINVAL && reader->fd_direct && reader->direct) {
			reader->direct = false;
			set_direct(reader, false);
			continue;
		}
		if (got <= 0)
			return read_failed(reader, got ? errno : ESTALE, err);
		offset += (uint64_t)got;
		for (; count > 1 && (size_t)got >= parts->iov_len; parts++, count--)
			got -= (ssize_t)parts->iov_len;
		parts->iov_base = (char *)parts->iov_base + got;
		parts->iov_len -= (size_t)got;
	}
	return 0;
}

static int read_span(struct reader *reader, struct span span, struct ckptfs_error *err)
{
	return read_fully(reader, span.offset, &(struct iovec){ span.data, span.length }, 1,
			  bytes_in_file(reader, span.offset, span.length), err);
}

int reader_scatter(struct reader *reader, uint64_t offset, struct iovec *parts, int count,
		   bool cold, struct ckptfs_error *err)
{
	uint64_t bytes = 0;

	for (int i = 0; i < count; i++)
		bytes += parts[i].iov_len;
	if (cold && reader->sweeps)
		residency_load_huge(&reader->residency, offset, bytes);
	set_direct(reader, false);
	count_read(reader, bytes, cold);
	return read_fully(reader, offset, parts, count, bytes, err);
}

int reader_to_gpu(struct reader *reader, uint64_t offset, struct gpu *gpu, uint64_t address,
		  uint64_t length, struct ckptfs_error *err)
{
	set_direct(reader, reader->direct);
	if (!reader->cufile_tried)
		TRY(cufile_open(gpu, reader->fd, &reader->cufile, err));
	reader->cufile_tried = true;
	if (!reader->cufile || !cufile_read(reader->cufile, gpu, address, length, offset))
		return 0;
	reader->tally->disk += length;
	reader->tally->paths |= PATH_CUFILE | (cufile_is_real(reader->cufile) ? PATH_GDS : 0);
	return 1;
}

static int read_warm(struct reader *reader, struct span span, struct ckptfs_error *err)
{
	struct iovec part = { span.data, bytes_in_file(reader, span.offset, span.length) };

	return reader_scatter(reader, span.offset, &part, 1, false, err);
}

/* Direct reads are cut at multiples of the block size in the file, as its stripes are. */
static int queue_cold(struct reader *reader, struct span span, struct ckptfs_error *err)
{
	uint64_t block = reader->engine->settings.block_size;
	uint64_t end =
		span.offset + round_up(bytes_in_file(reader, span.offset, span.length), IO_ALIGN);

	while (span.offset < end) {
		struct span *queued = ARRAY_PUSH(&reader->queue);

		if (!queued)
			return error_no_memory(err);
		span.length = end - span.offset;
		if (reader->direct)
			span.length = MIN(span.length, block - span.offset % block);
		*queued = span;
		span.offset += span.length;
		span.data += span.length;
	}
	return 0;
}

static int read_queued(struct reader *reader, struct ckptfs_error *err)
{
	unsigned depth = reader->engine->settings.queue_depth;
	struct span *spans = reader->queue.items;
	size_t count = reader->queue.count;
	uint64_t bytes = 0;

	if (!count)
		return 0;
	THROUGH_GATE(reader->gate);
	set_direct(reader, reader->direct);
	for (size_t i = 0; i < count; i++) {
		bytes += bytes_in_file(reader, spans[i].offset, spans[i].length);
		if (!reader->direct && reader->sweeps)
			residency_load_huge(&reader->residency, spans[i].offset, spans[i].length);
		if (i && depth > 1 && !reader->direct && !reader->in_mount)
			posix_fadvise(reader->fd, (off_t)spans[i].offset, (off_t)spans[i].length,
				      POSIX_FADV_WILLNEED);
	}
	if (reader->direct && count > 1 && depth > 1 &&
	    ring_read(&reader->ring, depth, reader->fd, reader->file->id.size, spans, count))
		reader->tally->paths |= PATH_URING;
	for (size_t i = 0; i < count; i++)
		if (spans[i].length)
			TRY(read_span(reader, spans[i], err));
	count_read(reader, bytes, true);
	return 0;
}

int reader_fill(struct reader *reader, uint64_t base, uint8_t *slot, struct pages *pages,
		const struct pages *cold, const struct pages *valid, struct ckptfs_error *err)
{
	struct pages far = *cold, near = *pages;

	pages_widen(&far, IO_ALIGN, COLD_GAP);
	pages_subtract(&far, valid);
	pages_widen(&near, IO_ALIGN, WARM_GAP);
	pages_subtract(&near, valid);
	pages_subtract(&near, &far);
	reader->queue.count = 0;
	for (uint64_t begin, end = 0; pages_next_run(&near, &begin, &end);)
		TRY(read_warm(reader, (struct span){ base + begin, end - begin, slot + begin },
			      err));
	for (uint64_t begin, end = 0; pages_next_run(&far, &begin, &end);)
		TRY(queue_cold(reader, (struct span){ base + begin, end - begin, slot + begin },
			       err));
	pages_unite(pages, &near);
	pages_unite(pages, &far);
	return read_queued(reader, err);
}

static bool is_cached(struct fetcher *fetcher, uint64_t offset, uint64_t length)
{
	struct reader *reader = (struct reader *)fetcher;

	if (offset >= reader->cached_begin && offset + length <= reader->cached_end)
		return true;
	for (uint64_t at = 0; at < length; at += SLOT_SIZE) {
		struct pages pages = { 0 };

		pages_add(&pages, 0, MIN(length - at, SLOT_SIZE));
		pages = reader_cold_pages(reader, offset + at, &pages);
		if (pages_bytes(&pages))
			return false;
	}
	reader->cached_begin = offset;
	reader->cached_end = offset + length;
	return true;
}

static int fetch(struct fetcher *fetcher, const struct span *spans, size_t count,
		 struct ckptfs_error *err)
{
	struct reader *reader = (struct reader *)fetcher;

	reader->queue.count = 0;
	for (size_t i = 0; i < count; i++)
		TRY(is_cached(fetcher, spans[i].offset, spans[i].length) ?
			    read_warm(reader, spans[i], err) :
			    queue_cold(reader, spans[i], err));
	return read_queued(reader, err);
}

struct fetcher *reader_fetcher(struct reader *reader)
{
	reader->fetcher.read = fetch;
	reader->fetcher.is_cached = is_cached;
	reader->cached_end = 0;
	if (!reader->fetcher.scratch)
		reader->fetcher.scratch = alloc_for_io(FETCH_SCRATCH_SIZE);
	return reader->fetcher.scratch ? &reader->fetcher : NULL;
}
