#include "client/route.h"

#include "client/bounce.h"
#include "client/bypass.h"
#include "client/ipc.h"
#include "plan/plan.h"

/* A context takes the daemon a tenth of a second. Reading this much from a mount takes less. */
#define SMALL_LOAD (64 * MIB)
#define BY_DAEMON (CKPTFS_WAY_IPC | CKPTFS_WAY_BOUNCE)

static bool holds(const struct gpu_allocation *allocation, uint64_t address, uint64_t length)
{
	return address >= allocation->base && length <= allocation->size &&
	       address - allocation->base <= allocation->size - length;
}

/* For the dtype option and again for the request, which only this handle's own catalog can do. */
static bool casts_twice(const struct request *request)
{
	const struct tensor *tensor = request->tensor;

	return tensor->dtype != tensor->stored && request->dtype && request->dtype != tensor->dtype;
}

static enum ckptfs_way choose_way(const struct catalog *catalog, const struct target *target)
{
	if (!catalog->mount_generation || casts_twice(&target->request))
		return CKPTFS_WAY_LOCAL;
	if (target->allocation.exportable)
		return CKPTFS_WAY_IPC;
	return tensor_is_ragged(target->request.tensor) ? CKPTFS_WAY_LOCAL : CKPTFS_WAY_BOUNCE;
}

/* `last` is the allocation of the device target before this one, or zero. */
static int find_on_device(struct ckptfs_load *load, struct target *target,
			  struct gpu_allocation *last, struct ckptfs_error *err)
{
	const struct catalog *catalog = load->ckpt->catalog;
	struct request *request = &target->request;
	struct gpu_allocation *found = &target->allocation;

	*found = *last;
	if (!holds(found, request->address, 1))
		TRY(error_prefix(
			err, gpu_find_allocation(load->engine->gpus, request->address, found, err),
			"%s: tensor '%s'", catalog->path, request->tensor->name));
	if (found->exportable && !holds(found, request->address, target->size.reach))
		return tensor_error(err, EINVAL, catalog->path, request->tensor,
				    "its %" PRIu64
				    " bytes run past the end of the destination's allocation",
				    target->size.reach);
	if (found->gpu != last->gpu || found->context != last->context)
		TRY(gpu_wait_for_caller(found, &load->streams, err));
	*last = *found;
	request->gpu = found->gpu;
	target->way = choose_way(catalog, target);
	return 0;
}

/* In a mount a load may be several plans, of which each would find only its own holes. */
static int check_coverage(const struct catalog *catalog, const struct request *request,
			  struct ckptfs_error *err)
{
	CLEANUP(plan_free) struct plan plan = { 0 };

	if (!catalog->mount_generation || !request->tensor->has_holes)
		return 0;
	return plan_build(&plan, catalog, request, 1, err);
}

int load_prepare(struct ckptfs_load *load, struct ckptfs_error *err)
{
	struct gpu_allocation last = { 0 };

	for (size_t i = 0; i < load->targets.count; i++) {
		struct target *target = &load->targets.items[i];

		target->way = target->size.bytes ? CKPTFS_WAY_LOCAL : 0;
		TRY(error_in_request(
			err, check_coverage(load->ckpt->catalog, &target->request, err), i));
		if (target->size.bytes && target->memory == CKPTFS_MEMORY_CUDA)
			TRY(error_in_request(err, find_on_device(load, target, &last, err), i));
	}
	return 0;
}

unsigned load_ways(const struct ckptfs_load *load)
{
	unsigned ways = 0;

	for (size_t i = 0; i < load->targets.count; i++)
		ways |= load->targets.items[i].way;
	return ways;
}

/*
 * Of the targets that go one of those ways. Counts whole rows of each tensor's first dimension,
 * since a read may not be able to skip any.
 */
static bool is_small(const struct ckptfs_load *load, unsigned ways)
{
	uint64_t bytes = 0;

	for (size_t i = 0; i < load->targets.count && bytes <= SMALL_LOAD; i++) {
		const struct request *request = &load->targets.items[i].request;
		const struct tensor *tensor = request->tensor;
		uint64_t whole = tensor_bytes(tensor);

		if (!(load->targets.items[i].way & ways))
			continue;
		bytes += request->size && tensor->ndim ?
				 whole / (uint64_t)tensor->shape[0] * (uint64_t)request->size[0] :
				 whole;
	}
	return bytes <= SMALL_LOAD && !load->expect_more;
}

static void do_without_daemon(struct ckptfs_load *load)
{
	load->task.progress.done = 0;
	load->tally.delivered = 0;
	for (size_t i = 0; i < load->targets.count; i++)
		if (load->targets.items[i].way & BY_DAEMON)
			load->targets.items[i].way = CKPTFS_WAY_LOCAL;
}

static int load_by_daemon(struct ckptfs_load *load, struct ckptfs_error *err)
{
	CLEANUP(link_closep) struct link *link = NULL;
	unsigned ways = load_ways(load);
	bool bounces = ways & CKPTFS_WAY_BOUNCE;
	int rc = 0;

	if (!(ways & BY_DAEMON))
		return 0;
	TRY(link_open(load->ckpt->catalog, &load->task.progress, &load->tally, &link, err));
	if (is_small(load, BY_DAEMON) && link_needs_context(link)) {
		do_without_daemon(load);
		return 0;
	}
	if (ways & CKPTFS_WAY_IPC)
		rc = load_by_ipc(load, link, !bounces && !load->expect_more, err);
	if (bounces && rc == 0)
		rc = load_by_bounce(load, link, err);
	if (rc < 0 || (bounces && !load->expect_more))
		link_release_gpu(load->ckpt->catalog);
	if (rc != -ENODEV)
		return rc;
	load->fallback = *err;
	do_without_daemon(load);
	return 0;
}

/*
 * Asking and opening take the longer, the larger the checkpoint. A small load repays that only if
 * the checkpoint is small too, and the alternative is to upload from the mount's files.
 */
static bool is_worth_asking(const struct ckptfs_load *load)
{
	const struct catalog *catalog = load->ckpt->catalog;

	return catalog->mount_generation &&
	       (!is_small(load, BY_DAEMON | CKPTFS_WAY_LOCAL) ||
		(catalog->file_bytes <= SMALL_LOAD && load_ways(load) & BY_DAEMON));
}

/* The source of the mount, if the daemon offers it. Once it has, the handle keeps to that. */
static const struct catalog *find_source(const struct ckptfs_load *load)
{
	struct ckptfs *ckpt = load->ckpt;
	struct catalog *known = ckpt->source, *opened;
	struct ckptfs_ioc_source offer;

	if (known || !is_worth_asking(load) || !link_ask_for_source(ckpt->catalog, &offer) ||
	    !(opened = bypass_open(&offer)))
		return known;
	if (atomic_compare_exchange_strong(&ckpt->source, &known, opened))
		return opened;
	catalog_free(opened);
	return known;
}

/* The same request of the mount's source. Its tensor is NULL if there is none. */
static struct request aim_at_source(const struct catalog *source, struct request request)
{
	const struct tensor *shown = request.tensor;

	request.tensor = shown->is_cut || casts_twice(&request) ?
				 NULL :
				 catalog_tensor(source, shown->stored_name, shown->stored_name_len);
	request.dtype = request.dtype ?: shown->dtype;
	return request;
}

static bool source_serves_all(const struct ckptfs_load *load, const struct catalog *source)
{
	for (size_t i = 0; i < load->targets.count; i++)
		if (!aim_at_source(source, load->targets.items[i].request).tensor)
			return false;
	return true;
}

/* From `source`, or else from the handle's own catalog. */
static int load_locally(struct ckptfs_load *load, const struct catalog *source,
			struct ckptfs_error *err)
{
	AUTO_FREE struct request *requests = calloc(load->targets.count + 1, sizeof(*requests));
	struct transfer transfer = { .engine = load->engine,
				     .catalog = source ?: load->ckpt->catalog,
				     .requests = requests,
				     .count = load->targets.count,
				     .keep = KEEP_CACHED,
				     .beside_caller = load->expect_more,
				     .progress = &load->task.progress,
				     .tally = &load->tally };
	/* Stands in for the requests that went another way, so that indexes keep their meaning. */
	const struct tensor nothing = { .name = "",
					.dtype = CKPTFS_U8,
					.stored = CKPTFS_U8,
					.ndim = 1,
					.shape = &(int64_t){ 0 } };

	if (!requests)
		return error_no_memory(err);
	for (size_t i = 0; i < load->targets.count; i++) {
		const struct target *target = &load->targets.items[i];

		if (target->way != CKPTFS_WAY_LOCAL)
			requests[i] = (struct request){ .tensor = &nothing };
		else
			requests[i] =
				source ? aim_at_source(source, target->request) : target->request;
	}
	return transfer_run(&transfer, err);
}

int load_fill(struct ckptfs_load *load, struct ckptfs_error *err)
{
	const struct catalog *source = find_source(load);

	load->bypassed = source && source_serves_all(load, source);
	if (load->bypassed) {
		do_without_daemon(load);
		return load_locally(load, source, err);
	}
	TRY(load_by_daemon(load, err));
	return load_ways(load) & CKPTFS_WAY_LOCAL ? load_locally(load, NULL, err) : 0;
}
