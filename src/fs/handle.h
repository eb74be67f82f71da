/* Open files and directories, the long calls on them, and each user's share. Thread-safe. */
#pragma once

#include "format/folder.h"
#include "fs/image.h"
#include "fs/requests.h"
#include "view/stream.h"

/* What one user can make the daemon hold. */
enum resource { HELD_HANDLES, HELD_REQUESTS, HELD_CALLS, RESOURCE_COUNT };

struct handle {
	struct node *node;
	struct snapshot *snapshot; /* NULL for a folder that is no checkpoint */
	struct content content;
	struct view_stream *stream;
	/* Held by each read, whose reply lets the kernel release the handle before it returns. */
	pthread_rwlock_t reading;
	struct image_use image;
	/* For struct prefill_order. */
	atomic_bool wants_prefill;
	_Atomic uint64_t asked, disk_before;

	/* The kernel lets one thread at a time list a directory. */
	struct listing children;

	atomic_bool busy; /* whoever sets it may use `list` */
	struct request_list list;

	/* private */
	struct ckptfs_error *failure;
	struct account *account;
	uint64_t held[RESOURCE_COUNT];
	LIST_ENTRY(handle) link;
};

/* Work that may take long, and that other threads can watch and cancel. */
struct call {
	struct progress progress;
	atomic_bool interrupted;
	/* private */
	struct handle *handle;
	LIST_ENTRY(call) link;
};

struct handles {
	pthread_mutex_t lock;
	LIST_HEAD(, handle) all;
	LIST_HEAD(, call) calls;
	struct table accounts;
	uint64_t held[RESOURCE_COUNT];
};

/* `trusted` users, such as the mount's owner, have higher limits. */
int handle_new(struct handles *handles, struct node *node, uid_t uid, bool trusted,
	       struct handle **out, struct ckptfs_error *err);
void handle_free(struct handles *handles, struct handle *handle);
/* Sets how much of a resource the handle holds; -EDQUOT if that takes its user over the limit. */
int handle_hold(struct handles *handles, struct handle *handle, enum resource resource,
		uint64_t amount, struct ckptfs_error *err);
/* Lets handles_rest() see the handle's stream. */
void handle_set_stream(struct handles *handles, struct handle *handle, struct view_stream *stream);
/* Keeps why a read failed, and returns whether it was the handle's first failure. */
bool handle_note_failure(struct handles *handles, struct handle *handle,
			 const struct ckptfs_error *failure);
/* 0, or the last failure noted. */
int handle_failure(struct handles *handles, const struct handle *handle, struct ckptfs_error *err);

int call_begin(struct handles *handles, struct handle *handle, struct call *call,
	       struct ckptfs_error *err);
void call_end(struct handles *handles, struct call *call);
/* The calls on one handle, or on all if it is NULL. */
void calls_cancel(struct handles *handles, const struct handle *handle);
struct ckptfs_ioc_progress calls_progress(struct handles *handles, const struct handle *handle);

uint64_t handles_held(struct handles *handles, enum resource resource);
/* Takes back the read-ahead of files that nobody has read for a while. */
void handles_rest(struct handles *handles);
/* Also frees the handles that the kernel never released. */
void handles_free(struct handles *handles);
