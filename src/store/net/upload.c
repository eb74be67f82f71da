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

#define LEAST_PART (8 * MIB) /* S3 wants 5 */
#define MAX_PARTS 10000
#define MARK_HEADER "X-Amz-Meta-Ckptfs-Upload"
#define LAST_REQUEST_TRIES 4

struct upload_file {
	struct upload *upload;
	char *url;
	int turn;
	uint64_t part_size;
	struct sender *sender; /* whose buffer is being filled */
	size_t filled, parts;
	char **etags;
	struct buf query; /* names the multipart upload, once there is one */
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

static int begin_parts(struct upload_file *file, struct ckptfs_error *err)
{
	CLEANUP(http_request_free)
	struct http_request request = s3_request(file->url, "POST", "uploads");
	CLEANUP(xml_free) struct xml xml = { 0 };

	file->etags = calloc(MAX_PARTS, sizeof(*file->etags));
	if (!file->etags)
		return error_no_memory(err);
	request.extra = file->object_headers;
	TRY(http_run(&request, 1, err));
	if (xml_parse(&xml, &request.reply.body) || !*xml_text(&xml, "UploadId"))
		return error_set(err, EPROTO, "%s: the server's answer begins no upload",
				 file->url);
	buf_puts(&file->query, "uploadId=");
	url_encode(&file->query, xml_text(&xml, "UploadId"), "");
	return buf_check(&file->query, err);
}

static int send_part(struct upload_file *file, struct ckptfs_error *err)
{
	struct sender *sender = TAKE(file->sender);

	if (!file->parts)
		TRY(begin_parts(file, err));
	if (file->parts == MAX_PARTS)
		return error_set(err, EFBIG, "%s: it has grown past %d parts", file->url,
				 MAX_PARTS);
	sender->etag = &file->etags[file->parts++];
	buf_printf(&sender->query, "partNumber=%zu&%s", file->parts, file->query.data);
	TRY(buf_check(&sender->query, err));
	sender->request = s3_request(file->url, "PUT", sender->query.data);
	sender->request.body = sender->data;
	sender->request.body_size = file->filled;
	file->filled = 0;
	return sender_start(sender, err);
}

int upload_append(struct upload_file *file, const void *data, size_t len, struct ckptfs_error *err)
{
	for (size_t done = 0, step; done < len; done += step) {
		if (file->filled == file->part_size)
			TRY(send_part(file, err));
		if (!file->sender)
			TRY(senders_take(&file->upload->senders, file->part_size, &file->sender,
					 err));
		step = MIN(len - done, file->part_size - file->filled);
		memcpy(file->sender->data + file->filled, (const char *)data + done, step);
		file->filled += step;
	}
	return 0;
}

int upload_end(struct upload_file *file, struct ckptfs_error *err)
{
	if (file->parts)
		return send_part(file, err);
	if (file->sender)
		buf_add(&file->body, TAKE(file->sender)->data, file->filled);
	return buf_check(&file->body, err);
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

	if (file->parts && !file->body.len) {
		buf_puts(&file->body, "<CompleteMultipartUpload>");
		for (size_t i = 0; i < file->parts; i++)
			buf_printf(&file->body,
				   "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>",
				   i + 1, file->etags[i]);
		buf_puts(&file->body, "</CompleteMultipartUpload>");
	}
	if (!request || file->body.failed)
		return error_no_memory(err);
	*request = s3_request(file->url, file->parts ? "POST" : "PUT", file->query.data);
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

	TRY(senders_wait(&upload->senders, err));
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

		for (size_t part = 0; part < file->parts; part++)
			free(file->etags[part]);
		free(file->etags);
		buf_free(&file->query);
		buf_free(&file->body);
		free(file->url);
		free(file);
	}
	free(upload->files.items);
	free(upload);
}
