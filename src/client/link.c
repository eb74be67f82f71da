#include "client/link.h"

#include <fcntl.h>
#include <stdio.h>

#include "catalog/chunk_index.h"
#include "catalog/derive.h"

#define MAX_LISTED (1U << 16)

_Static_assert(CKPTFS_MAX_DIMS == CKPTFS_IOC_MAX_DIMS, "every box fits in a request");

static int open_folder(const struct catalog *catalog)
{
	return open(catalog->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

int link_open(const struct catalog *catalog, struct progress *progress, struct tally *tally,
	      struct link **out, struct ckptfs_error *err)
{
	AUTO_FREE struct link *link = calloc(1, sizeof(*link));

	if (!link)
		return error_no_memory(err);
	link->catalog = catalog;
	link->progress = progress;
	link->tally = tally;
	link->add.generation = catalog->mount_generation;
	link->fd = open_folder(catalog);
	if (link->fd < 0)
		return file_failed(&(struct file){ .path = catalog->path }, errno, err);
	*out = TAKE(link);
	return 0;
}

void link_close(struct link *link)
{
	if (!link)
		return;
	close(link->fd);
	free(link->origins.items);
	free(link);
}

/* `result` begins the call's struct. */
static int call(const struct link *link, unsigned long command, struct ckptfs_ioc_result *result,
		struct ckptfs_error *err)
{
	int code, rc;

	do
		*result = (struct ckptfs_ioc_result){ 0 };
	while ((rc = ioctl(link->fd, command, result)) && errno == EINTR &&
	       !link->progress->cancelled);
	if (rc == 0)
		return 0;
	code = errno;
	if (!result->message[0])
		return error_set(err, code, "%s: the mount's daemon did not answer: %m",
				 link->catalog->path);
	rc = error_set(err, code, "%.*s", (int)sizeof(result->message), result->message);
	if ((uint64_t)result->request < link->origins.count)
		error_in_request(err, rc, link->origins.items[result->request]);
	return rc;
}

static int send_added(struct link *link, struct ckptfs_error *err)
{
	if (link->add.count)
		TRY(call(link, CKPTFS_IOC_ADD, &link->add.result, err));
	link->add.count = 0;
	return 0;
}

static int add_stored(struct link *link, const struct request *request, uint32_t flags,
		      const struct ckptfs_ioc_buffer *buffer, size_t origin,
		      struct ckptfs_error *err)
{
	size_t terms = (size_t)request->tensor->ndim * sizeof(int64_t), *noted;
	struct ckptfs_ioc_request *added;
	struct request_shape shape;

	if (link->origins.count == MAX_LISTED)
		TRY(link_run(link, 0, err));
	if (link->add.count == CKPTFS_IOC_BATCH)
		TRY(send_added(link, err));
	noted = ARRAY_PUSH(&link->origins);
	if (!noted)
		return error_no_memory(err);
	*noted = origin;
	request_shape(request, &shape);
	added = &link->add.requests[link->add.count++];
	*added =
		(struct ckptfs_ioc_request){ .buffer = *buffer,
					     .tensor = (uint32_t)request->tensor->stored_index,
					     .flags = flags |
						      (request->strides ? CKPTFS_IOC_STRIDED : 0) };
	snprintf(added->dtype, sizeof(added->dtype), "%s", dtypes[shape.dtype].name);
	memcpy(added->start, shape.box.start, terms);
	memcpy(added->size, shape.box.size, terms);
	if (request->strides)
		memcpy(added->strides, request->strides, terms);
	link->bytes += dtype_bytes(shape.dtype, box_volume(shape.box.ndim, shape.box.size));
	return 0;
}

/* A request for a tensor that this handle's recipe has cut, of which the daemon knows nothing. */
struct cut_request {
	struct link *link;
	const struct ckptfs_ioc_buffer *buffer;
	size_t origin;
	struct ckptfs_error *err;
	struct request_shape shape;
};

/* Asks for what one chunk holds of it, as a box of the tensor that the chunk is cut from. */
static int add_piece(void *arg, struct chunk *chunk)
{
	const struct cut_request *cut = arg;
	const struct derivation *from = chunk->from;
	const struct box *box = &cut->shape.box;
	int fixed = from->tensor->ndim - box->ndim;
	int64_t start[CKPTFS_MAX_DIMS], size[CKPTFS_MAX_DIMS], strides[CKPTFS_MAX_DIMS] = { 0 };
	struct ckptfs_ioc_buffer buffer = *cut->buffer;
	struct request piece = { from->tensor, start, size, cut->shape.dtype, .strides = strides };

	for (int d = 0; d < from->tensor->ndim; d++) {
		start[d] = from->chunk->start[d] + from->first[d];
		size[d] = 1;
	}
	for (int d = 0; d < box->ndim; d++) {
		int64_t low = MAX(box->start[d], chunk->start[d]);

		start[fixed + d] += (low - chunk->start[d]) * (d ? 1 : from->step);
		size[fixed + d] =
			MIN(box->start[d] + box->size[d], chunk->start[d] + chunk->size[d]) - low;
		strides[fixed + d] = cut->shape.strides[d];
		buffer.offset += (uint64_t)(low - box->start[d]) * (uint64_t)cut->shape.strides[d];
	}
	return add_stored(cut->link, &piece, from->step > 1 ? CKPTFS_IOC_EVERY_OTHER(fixed) : 0,
			  &buffer, cut->origin, cut->err);
}

int link_add(struct link *link, const struct request *request,
	     const struct ckptfs_ioc_buffer *buffer, size_t origin, struct ckptfs_error *err)
{
	struct cut_request cut = { link, buffer, origin, .err = err };

	if (!request->tensor->is_cut)
		return add_stored(link, request, 0, buffer, origin, err);
	request_shape(request, &cut.shape);
	return chunk_index_find(request->tensor, cut.shape.box.start, cut.shape.box.size, add_piece,
				&cut);
}

struct running {
	struct link *link;
	struct ckptfs_ioc_run run;
	uint64_t reported;
};

static int run_on_daemon(void *arg, struct progress *unused, struct ckptfs_error *err)
{
	struct running *running = arg;

	(void)unused;
	return call(running->link, CKPTFS_IOC_RUN, &running->run.result, err);
}

static void report(struct running *running, uint64_t done)
{
	done = MAX(MIN(done, running->link->bytes), running->reported);
	running->link->progress->done += done - running->reported;
	running->reported = done;
}

/* Cancels again each time, because the daemon may not have had the call the first time. */
static int watch(void *arg, uint64_t done, uint64_t total)
{
	struct running *running = arg;
	struct ckptfs_ioc_progress progress;

	(void)done, (void)total;
	if (running->link->progress->cancelled)
		ioctl(running->link->fd, CKPTFS_IOC_CANCEL);
	else if (!ioctl(running->link->fd, CKPTFS_IOC_PROGRESS, &progress))
		report(running, progress.done);
	return 0;
}

int link_run(struct link *link, uint32_t flags, struct ckptfs_error *err)
{
	struct running running = { .link = link, .run.flags = flags };
	const struct ckptfs_ioc_result *result = &running.run.result;
	struct task task = { .run = run_on_daemon, .arg = &running };

	TRY(send_added(link, err));
	TRY(progress_check(link->progress, err));
	TRY(task_start(&task, err));
	TRY(task_wait(&task, watch, &running, err));
	report(&running, link->bytes);
	link->tally->delivered += result->bytes;
	link->tally->disk += result->disk_bytes;
	link->tally->page_cache += result->page_cache_bytes;
	link->tally->cache += result->cache_bytes;
	link->tally->paths |= (result->flags & CKPTFS_IOC_UNPINNED ? PATH_UNPINNED : 0) |
			      (result->flags & CKPTFS_IOC_CUFILE ? PATH_CUFILE : 0) |
			      (result->flags & CKPTFS_IOC_GPU_DECODED ? PATH_GPU_DECODED : 0) |
			      (result->flags & CKPTFS_IOC_NO_KERNEL ? PATH_NO_KERNEL : 0);
	link->origins.count = link->bytes = 0;
	return 0;
}

bool link_needs_context(const struct link *link)
{
	struct ckptfs_ioc_version version = { 0 };

	return !ioctl(link->fd, CKPTFS_IOC_VERSION, &version) &&
	       !(version.features & CKPTFS_IOC_GPU_AT_HAND);
}

bool link_ask_for_source(const struct catalog *catalog, struct ckptfs_ioc_source *offer)
{
	AUTO_CLOSE int fd = open_folder(catalog);

	return !ioctl(fd, CKPTFS_IOC_SOURCE, offer) && offer->path[0] &&
	       offer->generation == catalog->mount_generation;
}

/* If this fails, the daemon lets go by itself within seconds. */
void link_release_gpu(const struct catalog *catalog)
{
	AUTO_CLOSE int fd = open_folder(catalog);

	ioctl(fd, CKPTFS_IOC_RUN, &(struct ckptfs_ioc_run){ .flags = CKPTFS_IOC_RELEASE_GPU });
}
