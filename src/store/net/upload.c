/*
 * A file of more than one part is a multipart upload, and a smaller one waits in memory for a PUT.
 * Either way one last request makes it appear. Each object carries its upload's random mark, which
 * tells whether such a request has worked when its answer was lost.
 */
#include "store/net/upload.h"

#include <stdio.h>
#include <sys/random.h>

#include "store/look.h"
#include "store/net/s3.h"
#include "store/net/senders.h"
#include "store/net/xml.h"

/* The least that S3 takes. A connection is slow, so the same memory is sent sooner in more parts.
 */
#define LEAST_PART (5 * MIB)
#define MAX_PARTS 10000
#define MARK_HEADER "X-Amz-Meta-Ckptfs-Upload"
#define LAST_REQUEST_TRIES 4

struct part {
	struct sender *sender; /* whose buffer it lies in, until it is full */
	uint64_t filled;
	char *etag;
};

struct upload_file {
	struct upload *upload;
	char *url;
	int turn;
	uint64_t part_size;
	/* Under the senders' lock while it is written. */
	ARRAY(struct part) parts;
	uint64_t written;
	bool has_parts;	  /* one of them is being sent, so it is a multipart upload */
	struct buf query; /* names that, once the server has begun it */
	struct buf body;  /* of the last request */
	/* A header with the condition for that, if it has one, and then the object's. */
	char headers[FILE_TAG_SIZE + 160];
	const char *object_headers;
	bool is_new; /* it replaces nothing, so deleting it loses nothing */
	enum { FILE_HIDDEN, FILE_ASKED, FILE_SHOWN } state;
};

struct upload {
	ARRAY(struct upload_file *) files;
	struct senders senders;
	char mark[17];
	bool is_published;
};

struct upload *upload_new(void)
{
	struct upload *upload = calloc(1, sizeof(*upload));
	uint64_t random;

	if (!upload || getrandom(&random, sizeof(random), 0) < 0) {
		free(upload);
		return NULL;
	}
	snprintf(upload->mark, sizeof(upload->mark), "%016" PRIx64, random);
	senders_init(&upload->senders);
	return upload;
}

/* All parts but the last are equal, as some servers demand. */
void upload_reserve(struct upload_file *file, uint64_t size)
{
	file->part_size = MAX(round_up(div_up(size, MAX_PARTS), MIB), LEAST_PART);
}

static void set_headers(struct upload_file *file, const char *name, const char *value)
{
	int len =
		name ? snprintf(file->headers, sizeof(file->headers), "%s: %s\n", name, value) : 0;

	file->object_headers = file->headers + len;
	snprintf(file->headers + len, sizeof(file->headers) - (size_t)len,
		 "Content-Type: application/octet-stream\n" MARK_HEADER ": %s\n",
		 file->upload->mark);
}

void upload_require(struct upload_file *file, const char *tag)
{
	file->is_new = !*tag;
	set_headers(file, *tag ? "If-Match" : "If-None-Match", *tag ? tag : "*");
}

int upload_add(struct upload *upload, const char *url, int turn, struct upload_file **out,
	       struct ckptfs_error *err)
{
	AUTO_FREE struct upload_file *file = calloc(1, sizeof(*file));
	struct upload_file **item;

	if (!file || !(item = ARRAY_PUSH(&upload->files)))
		return error_no_memory(err);
	*file = (struct upload_file){
		.upload = upload, .url = strdup(url), .turn = turn, .part_size = LEAST_PART
	};
	set_headers(file, NULL, NULL);
	*out = *item = TAKE(file);
	return (*out)->url ? 0 : error_no_memory(err);
}

/* ---- Parts ---- */

static int ask_for_upload(const struct upload_file *file, struct buf *query,
			  struct ckptfs_error *err)
{
	CLEANUP(http_request_free)
	struct http_request request = s3_request(file->url, "POST", "uploads");
	CLEANUP(xml_free) struct xml xml = { 0 };

	request.extra = file->object_headers;
	TRY(http_run(&request, 1, err));
	if (xml_parse(&xml, &request.reply.body) || !*xml_text(&xml, "UploadId"))
		return error_set(err, EPROTO, "%s: the server's answer begins no upload",
				 file->url);
	buf_puts(query, "uploadId=");
	url_encode(query, xml_text(&xml, "UploadId"), "");
	return buf_check(query, err);
}

/* Meanwhile other threads fill further parts, whose senders wait for this. */
static int begin_parts(struct upload_file *file, struct ckptfs_error *err)
{
	struct senders *senders = &file->upload->senders;
	struct ckptfs_error cause;
	struct buf query = { 0 };
	int rc = ask_for_upload(file, &query, &cause);

	LOCKED(&senders->lock);
	if (rc < 0) {
		buf_free(&query);
		senders_fail(senders, &cause);
		return error_set(err, -rc, "%s", cause.message);
	}
	file->query = query;
	pthread_cond_broadcast(&senders->changed);
	return 0;
}

static int await_beginning(const struct upload_file *file, struct ckptfs_error *err)
{
	LOCKED(&file->upload->senders.lock);
	while (!file->query.len)
		TRY(senders_pause(&file->upload->senders, err));
	return 0;
}

static int send_part(struct sender *sender, struct ckptfs_error *err)
{
	struct upload_file *file = sender->arg;
	CLEANUP(buf_free) struct buf query = { 0 };
	CLEANUP(http_request_free) struct http_request request = { 0 };
	const char *etag;

	TRY(await_beginning(file, err));
	buf_printf(&query, "partNumber=%zu&%s", sender->number + 1, file->query.data);
	TRY(buf_check(&query, err));
	request = s3_request(file->url, "PUT", query.data);
	request.body = sender->data;
	request.body_size = sender->size;
	TRY(http_run(&request, 1, err));
	etag = http_reply_header(&request.reply, "ETag");
	if (!*etag || strpbrk(etag, "<>&"))
		return error_set(err, EPROTO, "%s: the server gives a part no usable ETag",
				 file->url);
	LOCKED(&file->upload->senders.lock);
	file->parts.items[sender->number].etag = strdup(etag);
	return file->parts.items[sender->number].etag ? 0 : error_no_memory(err);
}

/* With the lock held. */
static int start_part(struct upload_file *file, size_t number, struct ckptfs_error *err)
{
	struct part *part = &file->parts.items[number];
	struct sender *sender = TAKE(part->sender);

	sender->send = send_part;
	sender->arg = file;
	sender->number = number;
	sender->size = part->filled;
	TRY(sender_start(sender, err));
	file->has_parts = true;
	return 0;
}

/* Parts get their buffers in order, so that the oldest bytes never wait behind newer ones. */
static int find_buffer(struct upload_file *file, size_t number, uint8_t **out,
		       struct ckptfs_error *err)
{
	struct senders *senders = &file->upload->senders;

	if (number >= MAX_PARTS)
		return error_set(err, EFBIG, "%s: it has grown past %d parts", file->url,
				 MAX_PARTS);
	LOCKED(&senders->lock);
	while (file->parts.count <= number) {
		struct sender *sender;
		struct part *part;

		TRY(senders_take(senders, file->part_size, &sender, err));
		if (!sender)
			continue;
		part = ARRAY_PUSH(&file->parts);
		if (!part)
			return error_no_memory(err);
		*part = (struct part){ .sender = sender };
	}
	*out = file->parts.items[number].sender->data;
	return 0;
}

/* Sends the part once it is full. 1 if it is the first, so that the upload must be begun. */
static int count_filled(struct upload_file *file, size_t number, uint64_t bytes,
			struct ckptfs_error *err)
{
	LOCKED(&file->upload->senders.lock);
	bool is_first = !file->has_parts;

	file->written += bytes;
	file->parts.items[number].filled += bytes;
	if (file->parts.items[number].filled < file->part_size)
		return 0;
	TRY(start_part(file, number, err));
	return is_first;
}

int upload_write(struct upload_file *file, const void *data, size_t len, uint64_t offset,
		 struct ckptfs_error *err)
{
	for (size_t done = 0, step; done < len; done += step) {
		uint64_t number = (offset + done) / file->part_size,
			 at = (offset + done) % file->part_size;
		uint8_t *buffer = NULL;
		int is_first;

		step = MIN(len - done, file->part_size - at);
		TRY(find_buffer(file, number, &buffer, err));
		memcpy(buffer + at, (const char *)data + done, step);
		is_first = count_filled(file, number, step, err);
		TRY(is_first > 0 ? begin_parts(file, err) : is_first);
	}
	return 0;
}

int upload_end(struct upload_file *file, uint64_t size, struct ckptfs_error *err)
{
	LOCKED(&file->upload->senders.lock);
	struct part *last = file->parts.count ? &file->parts.items[file->parts.count - 1] : NULL;

	if (file->written != size || file->parts.count != div_up(size, file->part_size))
		return error_set(err, EINVAL,
				 "%s: %" PRIu64 " of its %" PRIu64 " bytes were written", file->url,
				 file->written, size);
	if (!last || !last->sender)
		return 0;
	if (file->has_parts)
		return start_part(file, file->parts.count - 1, err);
	buf_add(&file->body, last->sender->data, last->filled);
	sender_return(TAKE(last->sender));
	return buf_check(&file->body, err);
}

static int await_parts(struct upload *upload, struct ckptfs_error *err)
{
	LOCKED(&upload->senders.lock);
	return senders_wait(&upload->senders, err);
}

/* ---- Many requests, of which some may fail ---- */

static void run_all(struct http_requests *requests)
{
	http_run(requests->items, requests->count, NULL);
}

/* Finds out which files have appeared though no answer said so. */
static void settle(const struct upload *upload)
{
	CLEANUP(http_requests_free) struct http_requests requests = { 0 };

	for (size_t i = 0; i < upload->files.count; i++) {
		const struct upload_file *file = upload->files.items[i];

		if (file->state == FILE_ASKED)
			s3_add_brief(&requests, s3_request(file->url, "HEAD", NULL), file);
	}
	run_all(&requests);
	for (size_t i = 0; i < requests.count; i++) {
		const struct http_request *request = &requests.items[i];

		if (!strcmp(http_reply_header(&request->reply, MARK_HEADER), upload->mark))
			((struct upload_file *)request->arg)->state = FILE_SHOWN;
	}
}

/* ---- Publishing ---- */

static int judge_last(struct http_request *request, struct ckptfs_error *err)
{
	const struct upload_file *file = request->arg;
	int rc = s3_judge(request, err), status = request->reply.status;

	if (request->extra == file->object_headers)
		return rc;
	/* Not every server knows conditions. */
	if (status == 501) {
		request->extra = file->object_headers;
		return HTTP_AGAIN;
	}
	if (status == 409 || status == 412 || (status == 404 && !file->is_new))
		return error_set(err, EEXIST, "%s: another writer has just put a file there",
				 file->url);
	return rc;
}

static int add_last(struct http_requests *requests, struct upload_file *file,
		    struct ckptfs_error *err)
{
	struct http_request *request = ARRAY_PUSH(requests);

	if (file->has_parts && !file->body.len) {
		buf_puts(&file->body, "<CompleteMultipartUpload>");
		for (size_t i = 0; i < file->parts.count; i++)
			buf_printf(&file->body,
				   "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>",
				   i + 1, file->parts.items[i].etag);
		buf_puts(&file->body, "</CompleteMultipartUpload>");
	}
	if (!request || file->body.failed)
		return error_no_memory(err);
	*request = s3_request(file->url, file->has_parts ? "POST" : "PUT", file->query.data);
	request->judge = judge_last;
	request->arg = file;
	request->extra = file->headers;
	request->body = file->body.data;
	request->body_size = file->body.len;
	request->optional = true;
	file->state = FILE_ASKED;
	return 0;
}

/* A server begins its answer before it has joined the parts, so a failure may have status 200. */
static int verdict_of(struct http_request *request)
{
	CLEANUP(xml_free) struct xml xml = { 0 };

	if (request->rc < 0 || !request->query)
		return request->rc;
	if (xml_parse(&xml, &request->reply.body) == 0 && *xml_text(&xml, "ETag"))
		return 0;
	error_format(&request->error, EPROTO, "%s: the server does not confirm the upload",
		     request->name);
	return s3_judge(request, &request->error) ?: HTTP_AGAIN;
}

/* Once: 0, a failure, or HTTP_AGAIN with a message. */
static int try_turn(struct upload *upload, int turn, struct ckptfs_error *err)
{
	CLEANUP(http_requests_free) struct http_requests requests = { 0 };
	const struct http_request *worst = NULL;

	for (size_t i = 0; i < upload->files.count; i++)
		if (upload->files.items[i]->turn == turn &&
		    upload->files.items[i]->state != FILE_SHOWN)
			TRY(add_last(&requests, upload->files.items[i], err));
	TRY(http_run(requests.items, requests.count, err));
	for (size_t i = 0; i < requests.count; i++) {
		struct http_request *request = &requests.items[i];

		request->rc = verdict_of(request);
		if (request->rc == 0)
			((struct upload_file *)request->arg)->state = FILE_SHOWN;
	}
	settle(upload);
	for (size_t i = 0; i < requests.count; i++)
		if (((const struct upload_file *)requests.items[i].arg)->state != FILE_SHOWN &&
		    (!worst || worst->rc == HTTP_AGAIN))
			worst = &requests.items[i];
	if (worst)
		*err = worst->error;
	return worst ? worst->rc : 0;
}

int upload_publish(struct upload *upload, struct ckptfs_error *err)
{
	struct ckptfs_error cause;
	int last = 0, rc = 0;

	TRY(await_parts(upload, err));
	for (size_t i = 0; i < upload->files.count; i++)
		last = MAX(last, upload->files.items[i]->turn);
	for (int turn = 0; turn <= last && rc == 0; turn++) {
		rc = HTTP_AGAIN;
		for (int i = 0; i < LAST_REQUEST_TRIES && rc == HTTP_AGAIN; i++)
			rc = try_turn(upload, turn, &cause);
	}
	look_afresh();
	upload->is_published = rc == 0;
	return rc ? error_set(err, cause.code, "%s", cause.message) : 0;
}

/* A lone file that has appeared is whole, and stays. Aborting comes first, since a request that was
 * cut off may still make its file appear. */
static void take_back(const struct upload *upload)
{
	CLEANUP(http_requests_free) struct http_requests aborts = { 0 };
	CLEANUP(string_list_free) struct string_list shown = { 0 };
	const struct progress uncancelled = { 0 };
	bool any_new = false;

	WATCHING(&uncancelled);
	for (size_t i = 0; i < upload->files.count; i++) {
		const struct upload_file *file = upload->files.items[i];

		if (file->query.len && file->state != FILE_SHOWN)
			s3_add_brief(&aborts, s3_request(file->url, "DELETE", file->query.data),
				     NULL);
		any_new |= file->is_new;
	}
	run_all(&aborts);
	if (!any_new || upload->files.count == 1)
		return;
	settle(upload);
	for (size_t i = 0; i < upload->files.count; i++)
		if (upload->files.items[i]->is_new && upload->files.items[i]->state == FILE_SHOWN)
			string_list_add(&shown, upload->files.items[i]->url);
	s3_remove(&shown, NULL);
}

void upload_free(struct upload *upload)
{
	senders_free(&upload->senders);
	if (!upload->is_published)
		take_back(upload);
	for (size_t i = 0; i < upload->files.count; i++) {
		struct upload_file *file = upload->files.items[i];

		for (size_t part = 0; part < file->parts.count; part++)
			free(file->parts.items[part].etag);
		free(file->parts.items);
		buf_free(&file->query);
		buf_free(&file->body);
		free(file->url);
		free(file);
	}
	free(upload->files.items);
	free(upload);
}
