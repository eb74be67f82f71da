#include "store/net/service.h"

#include <stdio.h>
#include <xxhash.h>

#include "store/io.h"

struct http_request service_request(const struct service *service, const char *path)
{
	return (struct http_request){ .name = path,
				      .prepare = service->prepare,
				      .judge = service->judge,
				      .follows = service->follows };
}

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

struct stat object_status(const char *path, const struct object *object)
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

struct file object_file(const struct service *service, const char *path,
			const struct object *object)
{
	struct stat status = object_status(path, object);
	struct file file = { .path = path,
			     .id = file_id_of(&status),
			     .backend = &service->backend };

	memcpy(file.tag, object->tag, sizeof(file.tag));
	return file;
}

bool file_use_copy(struct file *file, struct io *io)
{
	const struct backend *copies = service_of(file->backend)->copies;
	struct file remote = *file;

	file->backend = copies;
	if (copies && copies->find(file, io, NULL) == 0 && file->id.size == remote.id.size)
		return true;
	io_close(io);
	*file = remote;
	return false;
}
