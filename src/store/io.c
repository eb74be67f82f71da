#include "store/io.h"

#include "base/memory.h"
#include "store/crc_log.h"

/* The largest gap in the page cache that costs less to copy than a further call does. */
#define WARM_GAP (8 * KIB)

void io_close(struct io *io)
{
	if (io->file && io->backend->close)
		io->backend->close(io);
	io->file = NULL;
	io->unchecked = false;
	io->cached_end = io->peeked_end = 0;
}

void io_free(struct io *io)
{
	io_close(io);
	ring_close(&io->ring);
	free(io->queue.items);
	free(io->scratch);
}

int io_check(struct io *io, struct ckptfs_error *err)
{
	io->unchecked = false;
	io->cached_end = 0;
	return io->file && io->file->backend->check ? io->file->backend->check(io, err) : 0;
}

int io_open(struct io *io, const struct file *file, struct ckptfs_error *err)
{
	int rc;

	if (io->file == file)
		return 0;
	if (io->unchecked)
		TRY(io_check(io, err));
	io_close(io);
	io->file = file;
	io->backend = file->backend;
	rc = file->backend->open(io, err);
	if (rc < 0)
		io->file = NULL;
	return rc;
}

uint8_t *io_scratch(struct io *io)
{
	if (!io->scratch)
		io->scratch = alloc_for_io(IO_SCRATCH_SIZE);
	return io->scratch;
}

struct pages io_cold_pages(struct io *io, uint64_t base, const struct pages *pages)
{
	struct pages cold = *pages;

	if (io->residency.open)
		io->backend->drop_resident(io, base, &cold);
	return cold;
}

int io_scatter(struct io *io, uint64_t offset, struct iovec *parts, int count, bool cold,
	       struct ckptfs_error *err)
{
	return io->backend->scatter(io, offset, parts, count, cold, err);
}

int io_read_to_gpu(struct io *io, uint64_t offset, struct gpu *gpu, uint64_t address,
		   uint64_t length, struct ckptfs_error *err)
{
	return io->backend->is_local ?
		       io->backend->read_to_gpu(io, offset, gpu, address, length, err) :
		       0;
}

bool io_is_cached(struct io *io, uint64_t offset, uint64_t length)
{
	if (offset >= io->cached_begin && offset + length <= io->cached_end)
		return true;
	for (uint64_t at = 0; at < length; at += SLOT_SIZE) {
		struct pages pages = { 0 };

		pages_add(&pages, 0, MIN(length - at, SLOT_SIZE));
		pages = io_cold_pages(io, offset + at, &pages);
		if (pages_bytes(&pages))
			return false;
	}
	io->cached_begin = offset;
	io->cached_end = offset + length;
	return true;
}

static int read_or_queue(struct io *io, struct span span, bool cold, struct ckptfs_error *err)
{
	struct iovec part = { span.data, io_bytes_in_file(io, span.offset, span.length) };
	struct span *queued;

	if (!part.iov_len)
		return 0;
	if (!cold)
		return io_scatter(io, span.offset, &part, 1, false, err);
	queued = ARRAY_PUSH(&io->queue);
	if (!queued)
		return error_no_memory(err);
	*queued = (struct span){ span.offset, round_up(part.iov_len, IO_ALIGN), span.data };
	return 0;
}

static int read_queued(struct io *io, struct ckptfs_error *err)
{
	return io->queue.count ? io->file->backend->read(io, err) : 0;
}

int io_read(struct io *io, const struct span *spans, size_t count, struct ckptfs_error *err)
{
	io->unchecked = true;
	io->queue.count = 0;
	for (const struct span *span = spans; span < spans + count; span++)
		TRY(read_or_queue(io, *span, !io_is_cached(io, span->offset, span->length), err));
	return read_queued(io, err);
}

int io_fill(struct io *io, uint64_t base, uint8_t *slot, struct pages *pages,
	    const struct pages *cold, const struct pages *valid, struct ckptfs_error *err)
{
	struct pages runs[] = { *pages, *cold }, *near = &runs[0], *far = &runs[1];

	/* The rest of a stretch that was read in part would cost its CRC a request of its own. */
	pages_widen(far, io->file->crc_log ? CRC_STRETCH : IO_ALIGN, io->file->backend->gap);
	pages_subtract(far, valid);
	pages_widen(near, IO_ALIGN, WARM_GAP);
	pages_subtract(near, valid);
	pages_subtract(near, far);
	io->queue.count = 0;
	for (const struct pages *run = near; run <= far; run++) {
		for (uint64_t begin, end = 0; pages_next_run(run, &begin, &end);)
			TRY(read_or_queue(io,
					  (struct span){ base + begin, end - begin, slot + begin },
					  run == far, err));
		pages_unite(pages, run);
	}
	TRY(read_queued(io, err));
	for (uint64_t begin, end = 0; io->file->crc_log && pages_next_run(pages, &begin, &end);)
		crc_log_note(io->file->crc_log, base + begin, slot + begin, end - begin);
	return 0;
}

static int read_file(const struct source *source, void *to, size_t len, uint64_t offset,
		     struct ckptfs_error *err)
{
	const struct file *file = source->data;

	TRY(io_open(source->io, file, err));
	return file->backend->peek(source->io, to, len, offset, err);
}

struct source source_of_file(const struct file *file, struct io *io)
{
	return (struct source){ file->path, file->id.size, read_file, file, io, 0 };
}
