/*
 * Each segment of a version of a remote file has a sparse file: a checksum for each
 * page, and then the pages. A page counts only if it matches its checksum, so nothing needs syncing
 * or repair, and whatever goes wrong with the disk only costs a fetch. A reader locks the pages
 * that it is fetching, and the others wait for those. It never waits while it holds a lock.
 */
#include "store/net/cached.h"

#include <fcntl.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/progress.h"
#include "store/net/fetch.h"
#include "store/net/shelf.h"

#define SEGMENT (16 * MIB)
#define SEGMENT_PAGES (SEGMENT / IO_ALIGN)
#define POLL_US 4000
#define PATIENCE (30 * NS_PER_S) /* the holder of a lock may have been stopped */

struct segment {
	uint64_t begin, size; /* in the remote file */
	int fd;		      /* -1 if it cannot be kept */
};

struct spans {
	ARRAY(struct span) all; /* each lies in one segment */
	bool failed;
};

struct visit {
	struct io *io;
	int shelf_fd;
	XXH128_hash_t key;
	ARRAY(struct segment) segments;
};

static void spans_free(struct spans *spans)
{
	free(spans->all.items);
}

static void visit_free(struct visit *visit)
{
	for (size_t i = 0; i < visit->segments.count; i++)
		closep(&visit->segments.items[i].fd);
	free(visit->segments.items);
	closep(&visit->shelf_fd);
}

/* Adds the part of `span` from `begin` to `end`. */
static void add(struct spans *spans, const struct span *span, uint64_t begin, uint64_t end)
{
	struct span *last = spans->all.count ? &spans->all.items[spans->all.count - 1] : NULL;
	uint8_t *data = span->data + (begin - span->offset);

	if (last && last->offset + last->length == begin && last->data + last->length == data &&
	    begin % SEGMENT)
		last->length += end - begin;
	else if ((last = ARRAY_PUSH(&spans->all)))
		*last = (struct span){ begin, end - begin, data };
	else
		spans->failed = true;
}

static uint64_t sum_at(const struct segment *segment, uint64_t offset)
{
	return (offset - segment->begin) / IO_ALIGN * sizeof(uint64_t);
}

static uint64_t page_at(const struct segment *segment, uint64_t offset)
{
	return round_up(sum_at(segment, segment->begin + segment->size), IO_ALIGN) + offset -
	       segment->begin;
}

static struct segment segment_of(struct visit *visit, const struct span *span)
{
	const struct file *file = visit->io->file;
	struct segment segment = { round_down(span->offset, SEGMENT), .fd = -1 }, *kept;
	char name[64];

	for (size_t i = 0; i < visit->segments.count; i++)
		if (visit->segments.items[i].begin == segment.begin)
			return visit->segments.items[i];
	kept = ARRAY_PUSH(&visit->segments);
	if (!kept)
		return segment;
	segment.size = MIN(round_up(file->id.size - segment.begin, IO_ALIGN), SEGMENT);
	snprintf(name, sizeof(name), "%016" PRIx64 "%016" PRIx64 "-%" PRIu64, visit->key.high64,
		 visit->key.low64, segment.begin / SEGMENT);
	segment.fd = shelf_take(visit->shelf_fd, visit->io->policy.settings->cache_dir_size, name,
				page_at(&segment, segment.begin + segment.size));
	return *kept = segment;
}

/* Never 0, which stands for a page that is not there. It holds for that place alone. */
static uint64_t sum_of(const struct visit *visit, const struct span *span, uint64_t offset)
{
	uint64_t page = XXH3_64bits(span->data + (offset - span->offset),
				    io_bytes_in_file(visit->io, offset, IO_ALIGN));

	return XXH3_64bits_withSeed(&page, sizeof(page), visit->key.low64 + offset) ?: 1;
}

/* Reads the pages of a span that are kept, and adds the others to `missing`. */
static void load(struct visit *visit, const struct span *span, struct spans *missing)
{
	const struct segment segment = segment_of(visit, span);
	size_t count = span->length / IO_ALIGN, found = 0;
	uint64_t sums[SEGMENT_PAGES];

	if (pread(segment.fd, sums, count * sizeof(*sums), (off_t)sum_at(&segment, span->offset)) !=
	    (ssize_t)(count * sizeof(*sums)))
		memset(sums, 0, count * sizeof(*sums));
	for (size_t first = 0, next; first < count; first = next) {
		uint64_t begin = span->offset + first * IO_ALIGN;
		bool is_read;

		for (next = first + 1; next < count && !sums[next] == !sums[first];)
			next++;
		is_read = sums[first] &&
			  pread(segment.fd, span->data + first * IO_ALIGN,
				(next - first) * IO_ALIGN, (off_t)page_at(&segment, begin)) ==
				  (ssize_t)((next - first) * IO_ALIGN);
		for (size_t i = first; i < next; i++, begin += IO_ALIGN) {
			if (is_read && sums[i] == sum_of(visit, span, begin))
				found += io_bytes_in_file(visit->io, begin, IO_ALIGN);
			else
				add(missing, span, begin, begin + IO_ALIGN);
		}
	}
	if (found && visit->io->policy.tally) {
		visit->io->policy.tally->cache += found;
		io_count(visit->io, PATH_PREAD | PATH_BUFFERED, 0, 0);
	}
}

static void keep(struct visit *visit, const struct span *span)
{
	const struct segment segment = segment_of(visit, span);
	size_t count = span->length / IO_ALIGN,
	       len = io_bytes_in_file(visit->io, span->offset, span->length);
	uint64_t sums[SEGMENT_PAGES];

	if (pwrite(segment.fd, span->data, len, (off_t)page_at(&segment, span->offset)) !=
	    (ssize_t)len)
		return;
	for (size_t i = 0; i < count; i++)
		sums[i] = sum_of(visit, span, span->offset + i * IO_ALIGN);
	(void)!pwrite(segment.fd, sums, count * sizeof(*sums),
		      (off_t)sum_at(&segment, span->offset));
}

/* Sorts a part of a span into what it has locked, or needs no lock for, and what others have. */
static void claim(int fd, const struct span *span, uint64_t begin, uint64_t end, struct spans *own,
		  struct spans *others)
{
	struct flock lock = { .l_type = F_WRLCK,
			      .l_start = (off_t)begin,
			      .l_len = (off_t)(end - begin) };
	uint64_t from = begin, to = end;

	if (begin == end)
		return;
	if (!fcntl(fd, F_OFD_SETLK, &lock) || errno != EAGAIN) {
		add(own, span, begin, end);
		return;
	}
	if (!fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK && lock.l_len) {
		from = MAX(round_down(lock.l_start, IO_ALIGN), begin);
		to = MIN(round_up(lock.l_start + lock.l_len, IO_ALIGN), end);
	}
	claim(fd, span, begin, from, own, others);
	add(others, span, from, to);
	claim(fd, span, to, end, own, others);
}

/* Another reader may have brought some of them since the last look. */
static int fetch(struct visit *visit, const struct spans *own, struct ckptfs_error *err)
{
	CLEANUP(spans_free) struct spans missing = { 0 };
	struct io *io = visit->io;

	for (size_t i = 0; i < own->all.count; i++)
		load(visit, &own->all.items[i], &missing);
	io->queue.count = 0;
	for (size_t i = 0; i < missing.all.count; i++) {
		struct span *queued = ARRAY_PUSH(&io->queue);

		if (!queued)
			return error_no_memory(err);
		*queued = missing.all.items[i];
	}
	if (own->failed || missing.failed)
		return error_no_memory(err);
	if (missing.all.count)
		TRY(remote_fetch(io, err));
	for (size_t i = 0; i < missing.all.count; i++)
		keep(visit, &missing.all.items[i]);
	return 0;
}

/* Leaves in `wanted` what other readers are fetching. */
static int advance(struct visit *visit, struct spans *wanted, bool is_patient,
		   struct ckptfs_error *err)
{
	CLEANUP(spans_free) struct spans missing = { 0 }, own = { 0 };
	int rc;

	for (size_t i = 0; i < wanted->all.count; i++)
		load(visit, &wanted->all.items[i], &missing);
	wanted->all.count = 0;
	if (!missing.all.count && !missing.failed)
		return 0;
	for (size_t i = 0; i < missing.all.count; i++) {
		const struct span *span = &missing.all.items[i];

		claim(is_patient ? segment_of(visit, span).fd : -1, span, span->offset,
		      span->offset + span->length, &own, wanted);
	}
	own.failed |= missing.failed;
	rc = fetch(visit, &own, err);
	for (size_t i = 0; i < visit->segments.count; i++)
		fcntl(visit->segments.items[i].fd, F_OFD_SETLK,
		      &(struct flock){ .l_type = F_UNLCK });
	return rc;
}

/* A path leaves out the server and the query, and an ETag tells apart only one URL's versions. */
static int make_key(const struct file *file, XXH128_hash_t *key, struct ckptfs_error *err)
{
	CLEANUP(http_request_free)
	struct http_request request = service_request(service_of(file->backend), file->path);

	TRY(request.prepare(&request, err));
	TRY(buf_check(&request.url, err));
	*key = XXH3_128bits_withSeed(request.url.data, request.url.len,
				     XXH3_64bits(&file->id, sizeof(file->id)));
	return 0;
}

int remote_read(struct io *io, struct ckptfs_error *err)
{
	const struct engine_settings *settings = io->policy.settings;
	CLEANUP(visit_free) struct visit visit = { .io = io, .shelf_fd = -1 };
	CLEANUP(spans_free) struct spans wanted = { 0 };
	uint64_t began = now_ns();

	if (!settings || !*settings->cache_dir)
		return remote_fetch(io, err);
	visit.shelf_fd = shelf_open(settings->cache_dir, err);
	if (visit.shelf_fd == -ENOSPC || visit.shelf_fd == -EDQUOT)
		return remote_fetch(io, err);
	TRY(visit.shelf_fd);
	TRY(make_key(io->file, &visit.key, err));
	for (const struct span *span = io->queue.items; span < io->queue.items + io->queue.count;
	     span++) {
		for (uint64_t at = span->offset, end = at + span->length, next; at < end;
		     at = next) {
			next = MIN(round_down(at, SEGMENT) + SEGMENT, end);
			add(&wanted, span, at, next);
		}
	}
	for (;; usleep(POLL_US)) {
		TRY(progress_check(progress_watched(), err));
		TRY(advance(&visit, &wanted, now_ns() < began + PATIENCE, err));
		if (wanted.failed)
			return error_no_memory(err);
		if (!wanted.all.count)
			return 0;
	}
}
