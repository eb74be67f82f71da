#include "store/net/probe.h"

#include "store/look.h"
#include "store/net/fetch.h"
#include "store/net/libraries.h"
#include "store/net/memo.h"

#define MAX_PROBES 512 /* at once: their bytes must all stay in the memo */

uint64_t known_since(const struct service *service)
{
	return service->backend.is_immutable ? 0 : look_horizon();
}

bool known_object(const struct service *service, const char *path, struct object *object)
{
	AUTO_FREE char *parent = strdup(path);
	uint64_t since = known_since(service), listed = 0;

	if (parent && backend_to_parent(&service->backend, parent) && service->list_page)
		listed = memo_get(MEMO_FACTS, "names", parent, since, NULL, 0);
	*object = (struct object){ 0 };
	return memo_get(MEMO_FACTS, "object", path, MAX(since, listed), object, sizeof(*object)) ||
	       listed;
}

static int judge_probe(struct http_request *request, struct ckptfs_error *err)
{
	const struct service *service = request->arg;

	/* No range of an empty file can be satisfied. */
	return request->reply.status == 416 ? 0 : service->judge(request, err);
}

static int take_probe(struct http_request *request, struct object *object)
{
	const struct service *service = request->arg;
	const struct http_reply *reply = &request->reply;
	const char *etag = http_reply_header(reply, "ETag"), *path = request->name;
	const char *modified = http_reply_header(reply, "Last-Modified");

	*object = (struct object){ 0 };
	if (!service->list_page && reply->status / 100 == 2 &&
	    !strncasecmp(http_reply_header(reply, "Content-Type"), "text/html", 9))
		return error_set(&request->error, ENOENT, "%s: the server sends a web page for it",
				 path);
	TRY(request->rc);
	if (!*etag && !*modified && reply->status != 416 && !service->backend.is_immutable)
		return error_set(&request->error, EPROTO,
				 "%s: the server gives neither ETag nor Last-Modified, so a change "
				 "during the load could not be noticed",
				 path);
	*object = (struct object){ .kind = OBJECT_FILE,
				   .size = reply->status == 416 ? 0 : reply->total,
				   .mtime = MAX(lib.curl_getdate(modified, NULL), 0) };
	object_set_version(object, *etag ? etag : modified, *etag);
	return 0;
}

/* A listing has the last word, so that all of a folder's files are of one moment. */
static int note_probe(struct http_request *request)
{
	const struct service *service = request->arg;
	struct object found, known;
	int rc = take_probe(request, &found);
	bool is_known = known_object(service, request->name, &known) && known.kind != OBJECT_ABSENT;
	struct file file;

	if (!is_known && (rc == 0 || rc == -ENOENT || rc == -EACCES) &&
	    (rc == 0 || !service->list_page))
		memo_put(MEMO_FACTS, "object", request->name, &found, sizeof(found));
	TRY(rc);
	if (service->backend.is_immutable && is_known && found.size == known.size)
		found = known;
	file = object_file(service, request->name, &found);
	remote_keep(&file, 0, request->reply.body.data, request->reply.body.len);
	return 0;
}

int probe_files(const struct service *service, char *const *paths, size_t count, bool may_lack,
		struct ckptfs_error *err)
{
	AUTO_FREE struct http_request *requests = calloc(count + 1, sizeof(*requests));
	int rc;

	if (!requests)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++) {
		requests[i] = service_request(service, paths[i]);
		requests[i].arg = service;
		requests[i].judge = judge_probe;
		requests[i].length = REMOTE_HEAD;
		requests[i].optional = true;
	}
	rc = remote_run(requests, count, err);
	for (size_t i = 0; i < count; i++) {
		int noted = rc < 0 ? 0 : note_probe(&requests[i]);

		if (noted < 0 && !(may_lack && (noted == -ENOENT || noted == -EACCES)))
			rc = error_set(err, -noted, "%s", requests[i].error.message);
		http_request_free(&requests[i]);
	}
	return rc;
}

static void expect_next(const struct service *service, const struct string_list *paths,
			next_range_fn *next)
{
	AUTO_FREE struct file *files = calloc(paths->count + 1, sizeof(*files));
	AUTO_FREE struct file_range *ranges = calloc(paths->count + 1, sizeof(*ranges));
	CLEANUP(io_free) struct io io = { 0 };
	size_t count = 0;

	for (size_t i = 0; files && ranges && i < paths->count; i++) {
		uint8_t head[IO_ALIGN];
		struct object object;
		struct span span;
		size_t len;

		if (!known_object(service, paths->items[i], &object) || object.kind != OBJECT_FILE)
			continue;
		files[i] = object_file(service, paths->items[i], &object);
		len = MIN(sizeof(head), object.size);
		if (!remote_is_kept(&files[i], 0) || io_open(&io, &files[i], NULL) < 0 ||
		    remote_peek(&io, head, len, 0, NULL) < 0)
			continue;
		span = next(head, len, object.size);
		ranges[count++] = (struct file_range){ &files[i], span.offset, span.length };
	}
	remote_expect(&io, ranges, count);
}

void remote_expect_files(const struct backend *backend, const char *folder,
			 const struct string_list *names, next_range_fn *next)
{
	const struct service *service = service_of(backend);
	CLEANUP(string_list_free) struct string_list all = { 0 }, unread = { 0 };
	CLEANUP(io_free) struct io io = { 0 };

	for (size_t i = 0; i < names->count && unread.count < MAX_PROBES; i++) {
		struct object object;
		struct file file;
		bool is_known, is_here;

		if (backend_join_to(&service->backend, &all, folder, names->items[i], NULL) < 0)
			return;
		is_known = known_object(service, all.items[i], &object);
		file = object_file(service, all.items[i], &object);
		is_here = is_known && (object.kind != OBJECT_FILE || remote_is_kept(&file, 0) ||
				       file_use_copy(&file, &io));
		io_close(&io);
		if (!is_here && string_list_add(&unread, all.items[i]))
			return;
	}
	probe_files(service, unread.items, unread.count, true, NULL);
	if (next)
		expect_next(service, &all, next);
}
