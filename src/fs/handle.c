#include "fs/handle.h"

#define REST_AFTER (2 * NS_PER_S)

static const struct {
	const char *name;
	uint64_t stranger, trusted;
} limits[RESOURCE_COUNT] = {
	[HELD_HANDLES] = { "open files", 4096, 1 << 20 },
	[HELD_REQUESTS] = { "queued requests", CKPTFS_IOC_MAX_REQUESTS,
			    16 * (uint64_t)CKPTFS_IOC_MAX_REQUESTS },
	[HELD_CALLS] = { "running loads", 64, 1024 },
};

struct account {
	uid_t uid;
	bool trusted;
	uint64_t held[RESOURCE_COUNT];
};

static int hold(struct handles *handles, struct handle *handle, enum resource resource,
		uint64_t amount, struct ckptfs_error *err)
{
	struct account *account = handle->account;
	uint64_t limit = account->trusted ? limits[resource].trusted : limits[resource].stranger;
	uint64_t before = handle->held[resource];

	if (account->held[resource] - before + amount > limit)
		return error_set(err, EDQUOT, "user %u is at the limit of %" PRIu64 " %s",
				 account->uid, limit, limits[resource].name);
	account->held[resource] += amount - before;
	handles->held[resource] += amount - before;
	handle->held[resource] = amount;
	return 0;
}

int handle_hold(struct handles *handles, struct handle *handle, enum resource resource,
		uint64_t amount, struct ckptfs_error *err)
{
	LOCKED(&handles->lock);

	return hold(handles, handle, resource, amount, err);
}

static struct account *find_account(struct handles *handles, uid_t uid, bool trusted)
{
	struct account *account = table_get(&handles->accounts, &uid, sizeof(uid));

	if (account)
		return account;
	account = malloc(sizeof(*account));
	if (!account)
		return NULL;
	*account = (struct account){ .uid = uid, .trusted = trusted };
	if (!table_put(&handles->accounts, &account->uid, sizeof(uid), account))
		return account;
	free(account);
	return NULL;
}

int handle_new(struct handles *handles, struct node *node, uid_t uid, bool trusted,
	       struct handle **out, struct ckptfs_error *err)
{
	AUTO_FREE struct handle *handle = calloc(1, sizeof(*handle));
	LOCKED(&handles->lock);

	if (handle)
		handle->account = find_account(handles, uid, trusted);
	if (!handle || !handle->account)
		return error_no_memory(err);
	TRY(hold(handles, handle, HELD_HANDLES, 1, err));
	handle->node = node;
	pthread_rwlock_init(&handle->reading, NULL);
	LIST_INSERT_HEAD(&handles->all, handle, link);
	*out = TAKE(handle);
	return 0;
}

void handle_set_stream(struct handles *handles, struct handle *handle, struct view_stream *stream)
{
	LOCKED(&handles->lock);

	handle->stream = stream;
}

static void close_account(struct handles *handles, struct handle *handle)
{
	LOCKED(&handles->lock);
	struct account *account = handle->account;

	LIST_REMOVE(handle, link);
	for (enum resource resource = 0; resource < RESOURCE_COUNT; resource++)
		hold(handles, handle, resource, 0, NULL);
	if (!account->held[HELD_HANDLES]) {
		table_remove(&handles->accounts, &account->uid, sizeof(account->uid));
		free(account);
	}
}

void handle_free(struct handles *handles, struct handle *handle)
{
	close_account(handles, handle);
	pthread_rwlock_wrlock(&handle->reading);
	pthread_rwlock_unlock(&handle->reading);
	pthread_rwlock_destroy(&handle->reading);
	view_stream_freep(&handle->stream);
	content_free(&handle->content);
	request_list_free(&handle->list);
	listing_free(&handle->children);
	snapshot_unref(handle->snapshot);
	free(handle->failure);
	free(handle);
}

bool handle_note_failure(struct handles *handles, struct handle *handle,
			 const struct ckptfs_error *failure)
{
	LOCKED(&handles->lock);
	bool is_first = !handle->failure;

	if (is_first)
		handle->failure = malloc(sizeof(*failure));
	if (handle->failure)
		*handle->failure = *failure;
	return is_first;
}

int handle_failure(struct handles *handles, const struct handle *handle, struct ckptfs_error *err)
{
	LOCKED(&handles->lock);

	if (!handle->failure)
		return 0;
	return error_set(err, handle->failure->code, "%s", handle->failure->message);
}

int call_begin(struct handles *handles, struct handle *handle, struct call *call,
	       struct ckptfs_error *err)
{
	LOCKED(&handles->lock);

	TRY(hold(handles, handle, HELD_CALLS, handle->held[HELD_CALLS] + 1, err));
	call->handle = handle;
	LIST_INSERT_HEAD(&handles->calls, call, link);
	return 0;
}

void call_end(struct handles *handles, struct call *call)
{
	LOCKED(&handles->lock);

	LIST_REMOVE(call, link);
	hold(handles, call->handle, HELD_CALLS, call->handle->held[HELD_CALLS] - 1, NULL);
}

void calls_cancel(struct handles *handles, const struct handle *handle)
{
	LOCKED(&handles->lock);
	struct call *call;

	LIST_FOREACH(call, &handles->calls, link)
		if (!handle || call->handle == handle)
			call->progress.cancelled = true;
}

struct ckptfs_ioc_progress calls_progress(struct handles *handles, const struct handle *handle)
{
	LOCKED(&handles->lock);
	struct ckptfs_ioc_progress sum = { 0 };
	struct call *call;

	LIST_FOREACH(call, &handles->calls, link) {
		if (call->handle == handle) {
			sum.done += call->progress.done;
			sum.total += call->progress.total;
		}
	}
	return sum;
}

uint64_t handles_held(struct handles *handles, enum resource resource)
{
	LOCKED(&handles->lock);

	return handles->held[resource];
}

void handles_rest(struct handles *handles)
{
	LOCKED(&handles->lock);
	uint64_t idle_since = now_ns() - REST_AFTER;
	struct handle *handle;

	LIST_FOREACH(handle, &handles->all, link)
		if (handle->stream)
			view_stream_rest(handle->stream, idle_since);
}

void handles_free(struct handles *handles)
{
	for (struct handle *handle = LIST_FIRST(&handles->all), *next; handle; handle = next) {
		next = LIST_NEXT(handle, link);
		handle_free(handles, handle);
	}
	table_free(&handles->accounts);
}
