/*
 * Usage: plan_rank PATH RANK WAYS FILE
 * Loads one rank's rows of every tensor into FILE, and prints the seconds that it took to open the
 * checkpoint, to plan the load, and to run it. The run finds the chunks' bytes and plans again.
 */
#include <stdio.h>

#include "engine/transfer.h"
#include "format/format.h"
#include "plan/plan.h"

struct share {
	struct catalog *catalog;
	struct request *requests;
	struct box *boxes;
	char *memory;
	uint64_t bytes;
};

static void share_free(struct share *share)
{
	catalog_free(share->catalog);
	free(share->requests);
	free(share->boxes);
	free(share->memory);
}

static int make_requests(struct share *share, int64_t rank, int64_t ways, struct ckptfs_error *err)
{
	size_t count = share->catalog->tensors.count;

	share->requests = calloc(count, sizeof(*share->requests));
	share->boxes = calloc(count, sizeof(*share->boxes));
	if (!share->requests || !share->boxes)
		return error_no_memory(err);
	for (size_t i = 0; i < count; i++) {
		const struct tensor *tensor = share->catalog->tensors.items[i];
		struct box *box = &share->boxes[i];

		box_set(box, tensor->ndim, NULL, tensor->shape);
		ckptfs_shard(box->size[0], rank, ways, box->start, box->size);
		share->requests[i] =
			(struct request){ tensor, box->start, box->size, .address = share->bytes };
		share->bytes += dtype_bytes(tensor->dtype, box_volume(box->ndim, box->size));
	}
	share->memory = malloc(share->bytes + 1);
	for (size_t i = 0; i < count; i++)
		share->requests[i].address += (uintptr_t)share->memory;
	return share->memory ? 0 : error_no_memory(err);
}

/* The half of planning that comes before the chunks are located. */
static int find_chunks(const struct share *share, struct ckptfs_error *err)
{
	struct chunk_refs refs = { 0 };
	int rc;

	for (size_t i = 0; i < share->catalog->tensors.count; i++)
		TRY(request_check(share->catalog, &share->requests[i], NULL, err));
	rc = plan_list_unlocated(share->requests, share->catalog->tensors.count, &refs, err);
	free(refs.items);
	return rc;
}

static int plan_reads(const struct share *share, struct ckptfs_error *err)
{
	CLEANUP(plan_free) struct plan plan = { 0 };
	struct unit unit = { 0 };

	TRY(plan_build(&plan, share->catalog, share->requests, share->catalog->tensors.count, err));
	while (plan_next_unit(&plan, &unit))
		continue;
	return 0;
}

static int load(const struct share *share, struct ckptfs_error *err)
{
	CLEANUP(engine_freep) struct engine *engine = NULL;

	TRY(engine_new(NULL, 0, &engine, err));
	return transfer_run(&(struct transfer){ engine, share->catalog, share->requests,
						.count = share->catalog->tensors.count },
			    err);
}

static double lap(uint64_t *since)
{
	uint64_t before = *since;

	*since = now_ns();
	return (double)(*since - before) / NS_PER_S;
}

static int measure(char **args, struct ckptfs_error *err)
{
	CLEANUP(share_free) struct share share = { 0 };
	double opening, planning, loading;
	uint64_t clock = now_ns();
	FILE *out;

	TRY(format_open(args[0], NULL, NULL, &share.catalog, err));
	opening = lap(&clock);
	TRY(make_requests(&share, strtoll(args[1], NULL, 10), strtoll(args[2], NULL, 10), err));
	TRY(find_chunks(&share, err));
	planning = lap(&clock);
	TRY(load(&share, err));
	loading = lap(&clock);
	TRY(plan_reads(&share, err));
	printf("%f %f %f\n", opening, planning + lap(&clock), loading);
	out = fopen(args[3], "we");
	if (out)
		fwrite(share.memory, 1, share.bytes, out);
	return !out || fclose(out) ? error_set(err, errno, "%s: %m", args[3]) : 0;
}

int main(int argc, char **argv)
{
	struct ckptfs_error err = { .message = "usage: plan_rank PATH RANK WAYS FILE" };

	if (argc == 5 && !measure(argv + 1, &err))
		return 0;
	fprintf(stderr, "%s\n", err.message);
	return 2;
}
