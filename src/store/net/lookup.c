/* What a server has at a path: from its folder's listing, or from the first bytes of the file. */
#include <stdio.h>
#include <xxhash.h>

#include "store/net/libraries.h"
#include "store/net/memo.h"
#include "store/net/remote.h"

#define MAX_LISTED 1000000
#define MAX_PAGES 20000
#define MAX_PROBES 512 /* at once: their bytes must all stay in the memo */

/* A web server lists nothing, so a folder there holds those of these names that answer. */
static const char *const familiar_names[] = {
	".metadata",
	"pack.commit",
	"model.safetensors",
	"model.safetensors.index.json",
	"adapter_model.safetensors",
	"diffusion_pytorch_model.safetensors",
	"diffusion_pytorch_model.safetensors.index.json",
	"pytorch_model.bin",
	"pytorch_model.bin.index.json",
	"config.json",
	"adapter_config.json",
	"generation_config.json",
	"preprocessor_config.json",
	"processor_config.json",
	"tokenizer.json",
	"tokenizer.model",
	"tokenizer_config.json",
	"special_tokens_map.json",
	"added_tokens.json",
	"vocab.json",
	"vocab.txt",
	"merges.txt",
	"spiece.model",
	"sentencepiece.bpe.model",
	"chat_template.jinja",
	"chat_template.json",
};

int objects_add(struct objects *objects, const char *name, const struct object *object,
		struct ckptfs_error *err)
{
	struct named_object *entry;

	objects->seen++;
	if (!*name || !strcmp(name, ".") || !strcmp(name, "..") || strchr(name, '/'))
		return 0;
	entry = ARRAY_PUSH(&objects->all);
	if (entry)
		*entry = (struct named_object){ strdup(name), *object };
	return entry && entry->name ? 0 : error_no_memory(err);
}

void objects_free(struct objects *objects)
{
	for (size_t i = 0; i < objects->all.count; i++)
		free(objects->all.items[i].name);
	free(objects->all.items);
}

void object_set_version(struct object *object, const char *etag, bool is_etag)
{
	bool is_weak = !strncmp(etag, "W/", 2);
	const char *bare = etag + (is_weak ? 2 : 0);
	size_t len = strcspn(bare += *bare == '"', "\"");

	object->version = XXH3_64bits(bare, len);
	/* If-Match never holds for a weak one. The reply's own is compared in any case. */
	*object->tag = '\0';
	if (is_etag && !is_weak && len && len + 3 <= sizeof(object->tag))
		snprintf(object->tag, sizeof(object->tag), "\"%.*s\"", (int)len, bare);
}

static struct stat status_of(const char *path, const struct object *object)
{
	bool is_folder = object->kind == OBJECT_FOLDER;

	return (struct stat){ .st_dev = XXH3_64bits(path, strlen(path)) | 1,
			      .st_ino = is_folder ? 0 : object->version,
			      .st_mode = is_folder ? S_IFDIR | 0555 : S_IFREG | 0444,
			      .st_uid = geteuid(),
			      .st_gid = getegid(),
			      .st_size = (off_t)object->size,
			      .st_mtim.tv_sec = object->mtime,
			      .st_ctim.tv_nsec = is_folder ? (long)(object->version >> 1) : 0 };
}

static struct file file_of(const char *path, const struct object *object)
{
	struct stat status = status_of(path, object);
	struct file file = { .path = path, .id = file_id_of(&status), .backend = backend_of(path) };

	memcpy(file.tag, object->tag, sizeof(file.tag));
	return file;
}

static uint64_t horizon_of(const char *path)
{
	return service_of(path)->is_immutable ? 0 : look_horizon();
}

/* Whether it is known, if only as absent from a whole listing of its folder. */
static bool recall(const char *path, struct object *object)
{
	AUTO_FREE char *parent = strdup(path);
	uint64_t since = horizon_of(path), listed = 0;

	if (parent && path_to_parent(parent) && service_of(path)->list_page)
		listed = memo_get(MEMO_FACTS, "names", parent, since, NULL, 0);
	*object = (struct object){ 0 };
	return memo_get(MEMO_FACTS, "object", path, MAX(since, listed), object, sizeof(*object)) ||
	       listed;
}

/* ---- Asking for files' first bytes ---- */

static int judge_probe(struct http_request *request, struct ckptfs_error *err)
{
	/* No range of an empty file can be satisfied. */
	return request->reply.status == 416 ? 0 : service_of(request->name)->judge(request, err);
}

static int take_probe(struct http_request *request, struct object *object)
{
	const struct http_reply *reply = &request->reply;
	const char *etag = http_reply_header(reply, "ETag"), *path = request->name;
	const char *modified = http_reply_header(reply, "Last-Modified");

	*object = (struct object){ 0 };
	if (!service_of(path)->list_page && reply->status / 100 == 2 &&
	    !strncasecmp(http_reply_header(reply, "Content-Type"), "text/html", 9))
		return error_set(&request->error, ENOENT, "%s: the server sends a web page for it",
				 path);
	TRY(request->rc);
	if (!*etag && !*modified && reply->status != 416 && !service_of(path)->is_immutable)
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
	struct object found, known;
	int rc = take_probe(request, &found);
	bool is_known = recall(request->name, &known) && known.kind != OBJECT_ABSENT;
	struct file file;

	if (!is_known && (rc == 0 || rc == -ENOENT || rc == -EACCES) &&
	    (rc == 0 || !service_of(request->name)->list_page))
		memo_put(MEMO_FACTS, "object", request->name, &found, sizeof(found));
	TRY(rc);
	if (service_of(request->name)->is_immutable && is_known && found.size == known.size)
		found = known;
	file = file_of(request->name, &found);
	remote_keep(&file, 0, request->reply.body.data, request->reply.body.len);
	return 0;
}

/* Fails if one of them does. With `may_lack`, not for those that are absent or forbidden. */
static int probe(char *const *paths, size_t count, bool may_lack, struct ckptfs_error *err)
{
	AUTO_FREE struct http_request *requests = calloc(count + 1, sizeof(*requests));
	int rc;

	if (!requests)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++) {
		requests[i] = remote_request(paths[i]);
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

/* ---- Listing ---- */

static int try_names(const char *folder, struct objects *found, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list paths = { 0 };
	ONE_LOOK;

	for (size_t i = 0; i < COUNT_OF(familiar_names); i++)
		TRY(path_join_to(&paths, folder, familiar_names[i], err));
	TRY(probe(paths.items, paths.count, true, err));
	for (size_t i = 0; i < paths.count; i++) {
		struct object object;

		if (recall(paths.items[i], &object) && object.kind == OBJECT_FILE)
			TRY(objects_add(found, familiar_names[i], &object, err));
	}
	return 0;
}

static int read_pages(const char *folder, size_t limit, struct objects *found,
		      struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf next = { 0 };
	size_t pages = 0;

	do {
		if (found->seen > MAX_LISTED || ++pages > MAX_PAGES)
			return error_set(err, EFBIG, "%s: it holds more than %d names", folder,
					 MAX_LISTED);
		TRY(service_of(folder)->list_page(folder, &next, found, err));
		TRY(buf_check(&next, err));
	} while (next.len && found->seen < limit);
	found->is_partial = next.len;
	return 0;
}

static int compare_objects(const void *left, const void *right)
{
	const struct named_object *a = left, *b = right;

	return strcmp(a->name, b->name) ?: COMPARE(b->object.kind, a->object.kind);
}

/* Appends the names, each with its NUL. Of a key that is both a file and a folder, the folder. */
static int note_listing(const char *folder, struct objects *found, struct buf *names,
			struct object *own, struct ckptfs_error *err)
{
	struct named_object *all = found->all.items;

	if (found->all.count)
		qsort(all, found->all.count, sizeof(*all), compare_objects);
	for (size_t i = 0; i < found->all.count; i++)
		if (!i || strcmp(all[i].name, all[i - 1].name) != 0)
			buf_add(names, all[i].name, strlen(all[i].name) + 1);
	TRY(buf_check(names, err));
	/* First, so that it is forgotten first: while it stands, what is not noted is absent. */
	memo_put(MEMO_FACTS, found->is_partial ? "some names" : "names", folder, names->data,
		 names->len);
	*own = (struct object){ .kind = OBJECT_FOLDER,
				.version = XXH3_64bits(names->data, names->len) };
	for (size_t i = found->all.count; i-- > 0;) {
		AUTO_FREE char *path = path_join(folder, all[i].name);

		if (!path)
			return error_no_memory(err);
		memo_put(MEMO_FACTS, "object", path, &all[i].object, sizeof(all[i].object));
		own->version += all[i].object.version;
		own->mtime = MAX(own->mtime, all[i].object.mtime);
	}
	own->version |= 2;
	memo_put(MEMO_FACTS, "folder", folder, own, sizeof(*own));
	return found->is_partial;
}

static int absent(const char *path, struct ckptfs_error *err)
{
	return error_set(err, ENOENT, "%s: %s", path, strerror(ENOENT));
}

/* 1 if it stopped at `limit`. */
static int list(const char *folder, size_t limit, struct buf *names, struct object *own,
		struct ckptfs_error *err)
{
	const struct service *service = service_of(folder);
	CLEANUP(objects_free) struct objects found = { 0 };
	uint64_t since = horizon_of(folder);

	if (memo_get(MEMO_FACTS, "folder", folder, since, own, sizeof(*own))) {
		if (own->kind == OBJECT_ABSENT)
			return absent(folder, err);
		if (memo_read(MEMO_FACTS, "names", folder, since, names))
			return 0;
		if (limit == 1 && memo_read(MEMO_FACTS, "some names", folder, since, names))
			return 1;
	}
	if (service->list_page && recall(folder, own) && own->kind != OBJECT_FOLDER)
		return own->kind == OBJECT_FILE ?
			       error_set(err, ENOTDIR, "%s: %s", folder, strerror(ENOTDIR)) :
			       absent(folder, err);
	TRY(service->list_page ? read_pages(folder, limit, &found, err) :
				 try_names(folder, &found, err));
	if (found.seen || (service->list_page && !folder[service->backend.top_len(folder)]))
		return note_listing(folder, &found, names, own, err);
	memo_put(MEMO_FACTS, "folder", folder, &(struct object){ 0 }, sizeof(*own));
	return absent(folder, err);
}

int remote_list(const char *path, size_t limit, struct string_list *names, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };
	struct object own;
	int rc = list(path, limit, &text, &own, err);

	for (size_t at = 0; rc >= 0 && at < text.len; at += strlen(text.data + at) + 1)
		if (string_list_add(names, text.data + at))
			return error_no_memory(err);
	return rc;
}

/* ---- Looking up one path ---- */

static int find_folder(const char *path, struct object *object, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf names = { 0 };

	TRY(list(path, service_of(path)->is_immutable ? SIZE_MAX : 1, &names, object, err));
	return 0;
}

static int find_file(const char *path, struct object *object, struct ckptfs_error *err)
{
	AUTO_FREE char *copy = strdup(path);
	ONE_LOOK;

	if (!copy)
		return error_no_memory(err);
	if (!path[backend_of(path)->top_len(path)])
		return absent(path, err);
	if (!service_of(path)->is_immutable)
		TRY(probe(&copy, 1, false, err));
	else if (path_to_parent(copy))
		TRY(find_folder(copy, object, err));
	return recall(path, object) && object->kind != OBJECT_ABSENT ? 0 : absent(path, err);
}

/* Its name says which to try first. One who may read a bucket's files need not be able to list. */
static int look_up(const char *path, struct object *object, struct ckptfs_error *err)
{
	const struct service *service = service_of(path);
	const char *dot = strrchr(basename(path), '.');
	bool is_known = recall(path, object);
	bool as_file = service->is_immutable ||
		       (dot && !dot[1 + strspn(dot + 1, "abcdefghijklmnopqrstuvwxyz")]);
	struct ckptfs_error second;
	int rc, other;

	if (is_known && object->kind == OBJECT_FILE)
		return 0;
	if (!path[service->backend.top_len(path)] || (is_known && service->list_page) ||
	    (memo_get(MEMO_FACTS, "folder", path, horizon_of(path), object, sizeof(*object)) &&
	     object->kind == OBJECT_FOLDER))
		return find_folder(path, object, err);
	rc = (as_file ? find_file : find_folder)(path, object, err);
	if (rc != -ENOENT && rc != -EACCES)
		return rc < 0 || object->version ? rc : find_folder(path, object, err);
	other = (as_file ? find_folder : find_file)(path, object, &second);
	if (other < 0 && (rc == -EACCES || (other == -ENOENT && as_file)))
		return rc;
	return other < 0 ? error_set(err, -other, "%s", second.message) : 0;
}

int remote_stat(const char *path, struct stat *status, struct ckptfs_error *err)
{
	struct object object;

	TRY(look_up(path, &object, err));
	*status = status_of(path, &object);
	return 0;
}

static bool find_copy(struct file *file, struct io *io)
{
	const struct backend *copies = service_of(file->path)->copies;
	struct file remote = *file;

	file->backend = copies;
	if (copies && copies->find(file, io, NULL) == 0 && file->id.size == remote.id.size)
		return true;
	io_close(io);
	*file = remote;
	return false;
}

int remote_find(struct file *file, struct io *io, struct ckptfs_error *err)
{
	struct object object;

	if (!recall(file->path, &object))
		TRY(find_file(file->path, &object, err));
	if (object.kind == OBJECT_ABSENT)
		return absent(file->path, err);
	if (object.kind != OBJECT_FILE)
		return error_set(err, EBADMSG, "%s: not a regular file", file->path);
	*file = file_of(file->path, &object);
	return find_copy(file, io) ? 0 : io_open(io, file, err);
}

/* One listing answers for all of a folder's files. */
int remote_recheck(const struct file *file, struct ckptfs_error *err)
{
	const struct service *service = service_of(file->path);
	AUTO_FREE char *parent = strdup(file->path);
	struct object object;
	int rc = 0;

	if (service->is_immutable)
		return 0;
	if (!recall(file->path, &object) && service->list_page && parent && path_to_parent(parent))
		rc = find_folder(parent, &object, err);
	if (rc != -EIO && rc != -ECANCELED)
		rc = recall(file->path, &object) ? 0 : find_file(file->path, &object, err);
	if (rc < 0 && rc != -ENOENT)
		return rc;
	/* An empty file is read from no server, and its replies may have no version. */
	if (rc < 0 || object.kind != OBJECT_FILE || object.size != file->id.size ||
	    (object.size && object.version != file->id.inode))
		return file_failed(file, ESTALE, err);
	return 0;
}

static void expect_next(const struct string_list *paths, next_range_fn *next)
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

		if (!recall(paths->items[i], &object) || object.kind != OBJECT_FILE)
			continue;
		files[i] = file_of(paths->items[i], &object);
		len = MIN(sizeof(head), object.size);
		if (!remote_is_kept(&files[i], 0) || io_open(&io, &files[i], NULL) < 0 ||
		    remote_peek(&io, head, len, 0, NULL) < 0)
			continue;
		span = next(head, len, object.size);
		ranges[count++] = (struct file_range){ &files[i], span.offset, span.length };
	}
	remote_expect(&io, ranges, count);
}

void remote_expect_files(const char *folder, const struct string_list *names, next_range_fn *next)
{
	CLEANUP(string_list_free) struct string_list all = { 0 }, unread = { 0 };
	CLEANUP(io_free) struct io io = { 0 };

	for (size_t i = 0; i < names->count && unread.count < MAX_PROBES; i++) {
		struct object object;
		struct file file;
		bool is_known, is_here;

		if (path_join_to(&all, folder, names->items[i], NULL) < 0)
			return;
		is_known = recall(all.items[i], &object);
		file = file_of(all.items[i], &object);
		is_here = is_known && (object.kind != OBJECT_FILE || remote_is_kept(&file, 0) ||
				       find_copy(&file, &io));
		io_close(&io);
		if (!is_here && string_list_add(&unread, all.items[i]))
			return;
	}
	probe(unread.items, unread.count, true, NULL);
	if (next)
		expect_next(&all, next);
}
