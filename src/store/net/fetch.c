#include "store/net/fetch.h"

#include <stdio.h>

#include "store/net/memo.h"

#define MAX_REQUEST (8 * MIB)
/* A parser waits for each read, so a long one is cut up and a run of them is read ahead. */
#define PEEK_PART MIB
#define MAX_PEEK_AHEAD (16 * MIB)
#define MAX_EXPECTED (32 * MIB)

int remote_run(struct http_request *requests, size_t count, struct ckptfs_error *err)
{
	int rc;

	/* The hub allows few requests, so all readers of a file share one signed URL. */
	for (struct http_request *request = requests; request < requests + count; request++)
		if (request->follows && request->spans)
			memo_read(MEMO_FACTS, "location", request->name, 0, &request->location);
	rc = http_run(requests, count, err);
	for (struct http_request *request = requests; request < requests + count; request++)
		if (request->follows && request->ended && request->rc != -ECANCELED)
			memo_put(MEMO_FACTS, "location", request->name, request->location.data,
				 request->rc < 0 ? 0 : request->location.len);
	return rc;
}

static int prepare_range(struct http_request *request, struct ckptfs_error *err)
{
	const struct file *file = request->arg;

	if (*file->tag)
		http_add_header(&request->headers, "If-Match", file->tag);
	return service_of(file->backend)->prepare(request, err);
}

static int judge_range(struct http_request *request, struct ckptfs_error *err)
{
	const struct file *file = request->arg;
	int rc = service_of(file->backend)->judge(request, err);

	return rc == -ENOENT || request->reply.status == 416 ? file_failed(file, ESTALE, err) : rc;
}

/* Some servers ignore If-Match. */
static int admit_range(struct http_request *request, const struct http_reply *reply,
		       struct ckptfs_error *err)
{
	const struct file *file = request->arg;
	const char *etag = http_reply_header(reply, "ETag");
	struct object now = { .version = file->id.inode };

	if (!file->backend->is_immutable)
		object_set_version(&now, *etag ? etag : http_reply_header(reply, "Last-Modified"),
				   *etag);
	if (now.version != file->id.inode ||
	    (reply->total != file->id.size && reply->total != HTTP_UNKNOWN_SIZE))
		return file_failed(file, ESTALE, err);
	return 0;
}

/* Adds requests of at most `most` bytes for spans that ascend. Those that are near share one. */
static int fetch_add(struct http_requests *fetch, const struct file *file, const struct span *spans,
		     size_t count, uint64_t most, struct ckptfs_error *err)
{
	for (size_t first = 0, next; first < count; first = next) {
		uint64_t begin = spans[first].offset, end = begin + spans[first].length;

		for (next = first + 1; next < count && spans[next].offset <= end + REMOTE_GAP &&
				       spans[next].offset + spans[next].length <= begin + most;
		     next++)
			end = MAX(end, spans[next].offset + spans[next].length);
		for (end = MIN(end, file->id.size); begin < end; begin += most) {
			struct http_request *request = ARRAY_PUSH(fetch);

			if (!request)
				return error_no_memory(err);
			*request = service_request(service_of(file->backend), file->path);
			request->prepare = prepare_range;
			request->judge = judge_range;
			request->admit = admit_range;
			request->arg = file;
			request->offset = begin;
			request->length = MIN(end - begin, most);
			request->spans = spans + first;
			request->span_count = next - first;
		}
	}
	return 0;
}

static int fetch_run(struct http_requests *fetch, struct io *io, struct ckptfs_error *err)
{
	TRY(remote_run(fetch->items, fetch->count, err));
	for (size_t i = 0; i < fetch->count; i++)
		io_count(io, PATH_NETWORK, fetch->items[i].length, 0);
	return 0;
}

int remote_open(struct io *io, struct ckptfs_error *err)
{
	(void)err;
	io->direct = true;
	return 0;
}

static int compare_spans(const void *a, const void *b)
{
	return COMPARE(((const struct span *)a)->offset, ((const struct span *)b)->offset);
}

/* ---- The pages that parsers read, which are kept since several may want the same ---- */

struct page_name {
	char text[64];
};

static struct page_name page_name(const struct file *file, uint64_t offset)
{
	struct page_name name;

	snprintf(name.text, sizeof(name.text), "%" PRIx64 " %" PRIx64 " %" PRIx64,
		 file->id.device ^ file->id.size, file->id.inode, offset / IO_ALIGN);
	return name;
}

void remote_keep(const struct file *file, uint64_t offset, const void *data, size_t len)
{
	len = MIN(len, file->id.size - offset);
	for (size_t at = 0; at < len; at += IO_ALIGN)
		memo_put(MEMO_PAGES, "", page_name(file, offset + at).text, (const char *)data + at,
			 MIN(len - at, IO_ALIGN));
}

bool remote_is_kept(const struct file *file, uint64_t offset)
{
	return memo_get(MEMO_PAGES, "", page_name(file, offset).text, 0, NULL, 0);
}

/* Copies the kept pages that a range begins with, and returns how many bytes those gave. */
static size_t take_kept(const struct file *file, uint8_t *to, size_t len, uint64_t offset)
{
	uint8_t page[IO_ALIGN];
	size_t done = 0;

	while (done < len && memo_get(MEMO_PAGES, "", page_name(file, offset + done).text, 0, page,
				      sizeof(page))) {
		size_t skip = (offset + done) % IO_ALIGN, part = MIN(len - done, IO_ALIGN - skip);

		memcpy(to + done, page + skip, part);
		done += part;
	}
	return done;
}

/* A small file has often arrived whole with its first request. */
int remote_fetch(struct io *io, struct ckptfs_error *err)
{
	CLEANUP(http_requests_free) struct http_requests fetch = { 0 };
	const struct span *first = io->queue.items;
	uint64_t size = io->file->id.size;

	if (size <= REMOTE_HEAD && io->queue.count == 1 && !first->offset &&
	    first->length >= size && take_kept(io->file, first->data, size, 0) == size) {
		io_count(io, PATH_NETWORK, size, 0);
		return 0;
	}
	qsort(io->queue.items, io->queue.count, sizeof(*first), compare_spans);
	TRY(fetch_add(&fetch, io->file, io->queue.items, io->queue.count, MAX_REQUEST, err));
	return fetch_run(&fetch, io, err);
}

int remote_peek(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err)
{
	size_t done = take_kept(io->file, to, len, offset);
	CLEANUP(http_requests_free) struct http_requests fetch = { 0 };
	struct span span = { .offset = round_down(offset + done, IO_ALIGN) };
	AUTO_FREE uint8_t *memory = NULL;

	if (done == len)
		return 0;
	io->peek_ahead = span.offset && span.offset == io->peeked_end ?
				 MIN(8 * io->peek_ahead, MAX_PEEK_AHEAD) :
				 REMOTE_HEAD;
	span.length = MAX(round_up(offset + len, IO_ALIGN) - span.offset, io->peek_ahead);
	io->peeked_end = span.offset + span.length;
	span.data = memory = malloc(span.length);
	if (!memory)
		return error_no_memory(err);
	TRY(fetch_add(&fetch, io->file, &span, 1, PEEK_PART, err));
	TRY(fetch_run(&fetch, io, err));
	memcpy((char *)to + done, memory + (offset + done - span.offset), len - done);
	remote_keep(io->file, span.offset, memory, span.length);
	return 0;
}

/* The pages of a range from the first that is not kept. */
static struct span missing_pages(const struct file_range *range)
{
	uint64_t begin = round_down(range->offset, IO_ALIGN);
	uint64_t end = MIN(range->offset + range->length, range->file->id.size);

	while (begin < end && remote_is_kept(range->file, begin))
		begin += IO_ALIGN;
	return (struct span){ begin, begin < end ? round_up(end - begin, IO_ALIGN) : 0, NULL };
}

void remote_expect(struct io *io, const struct file_range *ranges, size_t count)
{
	AUTO_FREE struct span *spans = calloc(count + 1, sizeof(*spans));
	CLEANUP(http_requests_free) struct http_requests fetch = { 0 };
	uint64_t bytes = 0;
	size_t taken = 0;
	int rc = 0;

	for (; spans && taken < count; taken++) {
		spans[taken] = missing_pages(&ranges[taken]);
		spans[taken].length = MIN(spans[taken].length, MAX_EXPECTED - bytes);
		bytes += spans[taken].length;
	}

	AUTO_FREE uint8_t *memory = bytes ? malloc(bytes) : NULL;

	if (!memory)
		return;
	for (size_t i = 0, at = 0; i < taken; at += spans[i++].length)
		spans[i].data = memory + at;
	for (size_t first = 0, next; first < taken && rc == 0; first = next) {
		for (next = first + 1; spans[first].length && next < taken && spans[next].length &&
				       ranges[next].file == ranges[first].file &&
				       spans[next].offset >= spans[next - 1].offset;)
			next++;
		rc = fetch_add(&fetch, ranges[first].file, spans + first, next - first, PEEK_PART,
			       NULL);
	}
	if (rc < 0 || fetch_run(&fetch, io, NULL) < 0)
		return;
	for (size_t i = 0; i < taken; i++)
		if (spans[i].length)
			remote_keep(ranges[i].file, spans[i].offset, spans[i].data,
				    spans[i].length);
}
