/* What the back ends over HTTP share. Each adds how to address a file and how to list a folder. */
#pragma once

#include "store/backend.h"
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
	bool follows;	   /* redirects */
	bool is_immutable; /* a path names one version for ever, and listings tell all */
	/* Reads a file from this machine instead, where its `place` has one of the right size. */
	const struct backend *copies;
};

extern const struct service service_s3, service_https, service_http, service_hub;

int objects_add(struct objects *objects, const char *name, const struct object *object,
		struct ckptfs_error *err);
void objects_free(struct objects *objects);
/* Sets `version` and `tag` from an ETag, or from whatever stands in for one. */
void object_set_version(struct object *object, const char *etag, bool is_etag);

/* A request for a path, ready to run. */
struct http_request remote_request(const char *path);

/* For the fuzzer too. `prefix` is the folder's key and a slash, or is empty. */
int s3_parse_page(const struct buf *body, const char *prefix, struct buf *next,
		  struct objects *found, struct ckptfs_error *err);
int hub_parse_page(const struct http_reply *reply, struct buf *next, struct objects *found,
		   struct ckptfs_error *err);

/* ---- The calls of their back ends ---- */

/* A gap of this size costs a twentieth of a further request. */
#define REMOTE_GAP (256 * KIB)
/* The first request for a file brings this much: most headers, and most small files. */
#define REMOTE_HEAD (32 * KIB)

/* clang-format off */
#define REMOTE_CALLS \
	.gap = REMOTE_GAP, .is_far = true, .stat = remote_stat, .list = remote_list, \
	.expect_files = remote_expect_files, .find = remote_find, .recheck = remote_recheck, \
	.open = remote_open, .read = remote_read, .peek = remote_peek, .expect = remote_expect
/* clang-format on */

static inline const struct service *service_of(const char *path)
{
	return (const struct service *)backend_of(path);
}

/* lookup.c */
int remote_stat(const char *path, struct stat *status, struct ckptfs_error *err);
int remote_list(const char *path, size_t limit, struct string_list *names,
		struct ckptfs_error *err);
void remote_expect_files(const char *folder, const struct string_list *names, next_range_fn *next);
int remote_find(struct file *file, struct io *io, struct ckptfs_error *err);
int remote_recheck(const struct file *file, struct ckptfs_error *err);

/* cached.c: remote_fetch(), through `cache_dir` if there is one. */
int remote_read(struct io *io, struct ckptfs_error *err);

/* fetch.c */
int remote_open(struct io *io, struct ckptfs_error *err);
int remote_fetch(struct io *io, struct ckptfs_error *err);
int remote_peek(struct io *io, void *to, size_t len, uint64_t offset, struct ckptfs_error *err);
void remote_expect(struct io *io, const struct file_range *ranges, size_t count);
/* Runs requests for files, beginning where redirects last led. */
int remote_run(struct http_request *requests, size_t count, struct ckptfs_error *err);
/* Keeps bytes that begin on a page for remote_peek(). */
void remote_keep(const struct file *file, uint64_t offset, const void *data, size_t len);
bool remote_is_kept(const struct file *file, uint64_t offset);
