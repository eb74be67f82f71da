/* A back end over HTTP: how it addresses a file and lists a folder, and what it says of them. */
#pragma once

#include "store/file.h"
#include "store/net/http.h"
#include "store/net/text.h"

/* What a server says of a path. */
struct object {
	enum { OBJECT_ABSENT, OBJECT_FILE, OBJECT_FOLDER } kind;
	uint64_t size;
	uint64_t version; /* a hash; of a folder, 0 until it has been listed */
	int64_t mtime;	  /* in seconds since 1970 */
	char tag[FILE_TAG_SIZE];
};

struct objects {
	ARRAY(struct named_object {
		char *name;
		struct object object;
	}) all;
	size_t seen; /* those too whose names no path can hold */
	bool is_partial;
};

struct service {
	struct backend backend;
	/* Of requests whose `name` is a path. */
	int (*prepare)(struct http_request *request, struct ckptfs_error *err);
	int (*judge)(struct http_request *request, struct ckptfs_error *err);
	/*
	 * Adds a page of a folder's listing. `next` is empty at first, and is left so after the
	 * last. NULL if the server has no listings, so that familiar names must be tried.
	 */
	int (*list_page)(const char *folder, struct buf *next, struct objects *found,
			 struct ckptfs_error *err);
	bool follows; /* redirects */
	/* Reads a file from this machine instead, where its `place` has one of the right size. */
	const struct backend *copies;
};

static inline const struct service *service_of(const struct backend *backend)
{
	return (const struct service *)backend;
}

/* A request for a path, ready to run. */
struct http_request service_request(const struct service *service, const char *path);

int objects_add(struct objects *objects, const char *name, const struct object *object,
		struct ckptfs_error *err);
void objects_free(struct objects *objects);
/* Sets `version` and `tag` from an ETag, or from whatever stands in for one. */
void object_set_version(struct object *object, const char *etag, bool is_etag);

struct stat object_status(const char *path, const struct object *object);
/* The file borrows `path`. */
struct file object_file(const struct service *service, const char *path,
			const struct object *object);
/* Makes it the service's copy on this machine, open in `io`, if there is one. */
bool file_use_copy(struct file *file, struct io *io);
