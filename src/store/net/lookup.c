#include "store/net/lookup.h"

#include <xxhash.h>

#include "store/io.h"
#include "store/look.h"
#include "store/net/memo.h"
#include "store/net/probe.h"

#define MAX_LISTED 1000000
#define MAX_PAGES 20000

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

/* ---- Listing ---- */

static int try_names(const struct service *service, const char *folder, struct objects *found,
		     struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list paths = { 0 };
	ONE_LOOK;

	for (size_t i = 0; i < COUNT_OF(familiar_names); i++)
		TRY(backend_join_to(&service->backend, &paths, folder, familiar_names[i], err));
	TRY(probe_files(service, paths.items, paths.count, true, err));
	for (size_t i = 0; i < paths.count; i++) {
		struct object object;

		if (known_object(service, paths.items[i], &object) && object.kind == OBJECT_FILE)
			TRY(objects_add(found, familiar_names[i], &object, err));
	}
	return 0;
}

static int read_pages(const struct service *service, const char *folder, size_t limit,
		      struct objects *found, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf next = { 0 };
	size_t pages = 0;

	do {
		if (found->seen > MAX_LISTED || ++pages > MAX_PAGES)
			return error_set(err, EFBIG, "%s: it holds more than %d names", folder,
					 MAX_LISTED);
		TRY(service->list_page(folder, &next, found, err));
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
static int note_listing(const struct service *service, const char *folder, struct objects *found,
			struct buf *names, struct object *own, struct ckptfs_error *err)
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
		AUTO_FREE char *path = backend_join(&service->backend, folder, all[i].name);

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
static int list(const struct service *service, const char *folder, size_t limit, struct buf *names,
		struct object *own, struct ckptfs_error *err)
{
	CLEANUP(objects_free) struct objects found = { 0 };
	uint64_t since = known_since(service);

	if (memo_get(MEMO_FACTS, "folder", folder, since, own, sizeof(*own))) {
		if (own->kind == OBJECT_ABSENT)
			return absent(folder, err);
		if (memo_read(MEMO_FACTS, "names", folder, since, names))
			return 0;
		if (limit == 1 && memo_read(MEMO_FACTS, "some names", folder, since, names))
			return 1;
	}
	if (service->list_page && known_object(service, folder, own) && own->kind != OBJECT_FOLDER)
		return own->kind == OBJECT_FILE ?
			       error_set(err, ENOTDIR, "%s: %s", folder, strerror(ENOTDIR)) :
			       absent(folder, err);
	TRY(service->list_page ? read_pages(service, folder, limit, &found, err) :
				 try_names(service, folder, &found, err));
	if (found.seen || (service->list_page && !folder[service->backend.top_len(folder)]))
		return note_listing(service, folder, &found, names, own, err);
	memo_put(MEMO_FACTS, "folder", folder, &(struct object){ 0 }, sizeof(*own));
	return absent(folder, err);
}

int remote_list(const struct backend *backend, const char *path, size_t limit,
		struct string_list *names, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };
	struct object own;
	int rc = list(service_of(backend), path, limit, &text, &own, err);

	for (size_t at = 0; rc >= 0 && at < text.len; at += strlen(text.data + at) + 1)
		if (string_list_add(names, text.data + at))
			return error_no_memory(err);
	return rc;
}

/* ---- Looking up one path ---- */

static int find_folder(const struct service *service, const char *path, struct object *object,
		       struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf names = { 0 };

	TRY(list(service, path, service->backend.is_immutable ? SIZE_MAX : 1, &names, object, err));
	return 0;
}

static int find_file(const struct service *service, const char *path, struct object *object,
		     struct ckptfs_error *err)
{
	AUTO_FREE char *copy = strdup(path);
	ONE_LOOK;

	if (!copy)
		return error_no_memory(err);
	if (!path[service->backend.top_len(path)])
		return absent(path, err);
	if (!service->backend.is_immutable)
		TRY(probe_files(service, &copy, 1, false, err));
	else if (backend_to_parent(&service->backend, copy))
		TRY(find_folder(service, copy, object, err));
	return known_object(service, path, object) && object->kind != OBJECT_ABSENT ?
		       0 :
		       absent(path, err);
}

/* Its name says which to try first. One who may read a bucket's files need not be able to list. */
static int look_up(const struct service *service, const char *path, struct object *object,
		   struct ckptfs_error *err)
{
	const char *dot = strrchr(basename(path), '.');
	bool is_known = known_object(service, path, object);
	bool as_file = service->backend.is_immutable ||
		       (dot && !dot[1 + strspn(dot + 1, "abcdefghijklmnopqrstuvwxyz")]);
	struct ckptfs_error second;
	int rc, other;

	if (is_known && object->kind == OBJECT_FILE)
		return 0;
	if (!path[service->backend.top_len(path)] || (is_known && service->list_page) ||
	    (memo_get(MEMO_FACTS, "folder", path, known_since(service), object, sizeof(*object)) &&
	     object->kind == OBJECT_FOLDER))
		return find_folder(service, path, object, err);
	rc = (as_file ? find_file : find_folder)(service, path, object, err);
	if (rc != -ENOENT && rc != -EACCES)
		return rc < 0 || object->version ? rc : find_folder(service, path, object, err);
	other = (as_file ? find_folder : find_file)(service, path, object, &second);
	if (other < 0 && (rc == -EACCES || (other == -ENOENT && as_file)))
		return rc;
	return other < 0 ? error_set(err, -other, "%s", second.message) : 0;
}

int remote_stat(const struct backend *backend, const char *path, struct stat *status,
		struct ckptfs_error *err)
{
	struct object object;

	TRY(look_up(service_of(backend), path, &object, err));
	*status = object_status(path, &object);
	return 0;
}

int remote_find(struct file *file, struct io *io, struct ckptfs_error *err)
{
	const struct service *service = service_of(file->backend);
	struct object object;

	if (!known_object(service, file->path, &object))
		TRY(find_file(service, file->path, &object, err));
	if (object.kind == OBJECT_ABSENT)
		return absent(file->path, err);
	if (object.kind != OBJECT_FILE)
		return error_set(err, EBADMSG, "%s: not a regular file", file->path);
	*file = object_file(service, file->path, &object);
	return file_use_copy(file, io) ? 0 : io_open(io, file, err);
}

/* One listing answers for all of a folder's files. */
int remote_recheck(const struct file *file, struct ckptfs_error *err)
{
	const struct service *service = service_of(file->backend);
	AUTO_FREE char *parent = strdup(file->path);
	struct object object;
	int rc = 0;

	if (service->backend.is_immutable)
		return 0;
	if (!known_object(service, file->path, &object) && service->list_page && parent &&
	    backend_to_parent(&service->backend, parent))
		rc = find_folder(service, parent, &object, err);
	if (rc != -EIO && rc != -ECANCELED)
		rc = known_object(service, file->path, &object) ?
			     0 :
			     find_file(service, file->path, &object, err);
	if (rc < 0 && rc != -ENOENT)
		return rc;
	/* An empty file is read from no server, and its replies may have no version. */
	if (rc < 0 || object.kind != OBJECT_FILE || object.size != file->id.size ||
	    (object.size && object.version != file->id.inode))
		return file_failed(file, ESTALE, err);
	return 0;
}
