#include "engine/block.h"

#define SCATTER_MIN_ROW 512
/* Copying this much takes longer than a further system call. */
#define SCATTER_MIN_GAP (4 * KIB)

int block_copies(struct block *block,
		 int (*visit)(void *arg, const struct request *request, struct copy *copy))
{
	return unit_copies(block->worker->plan, block->unit, block->base, block->size, visit,
			   block);
}

static bool skips_between_rows(const struct copy *copy)
{
	return copy->ndim == 2 && copy->dims[0].from >= copy_row_width(copy) + SCATTER_MIN_GAP;
}

/* Whether it takes unchanged rows of a good size, which adjoin in the file or lie far apart. */
static bool is_scatter(const struct copy *copy)
{
	uint64_t width = copy_row_width(copy);

	return conversion_is_copy(copy->how) && copy_has_rows(copy) &&
	       (copy->ndim < 2 || (width >= SCATTER_MIN_ROW &&
				   (copy->dims[0].from == width || skips_between_rows(copy))));
}

static int survey(void *arg, const struct request *request, struct copy *copy)
{
	struct block *block = arg;
	bool scatters = is_scatter(copy);

	copy_mark_pages(copy, &block->pages);
	if (!block->copies++)
		block->first = request;
	block->last = request;
	block->serves_several |= request != block->first;
	block->bytes += copy_bytes(copy);
	block->can_scatter &= scatters;
	block->has_gaps |= skips_between_rows(copy);
	block->can_use_cufile = block->can_use_cufile && request->gpu && scatters &&
				copy->ndim < 2 && !copy->length;
	block->has_rows = block->has_rows && copy_has_rows(copy);
	block->is_aligned = block->is_aligned && copy_has_aligned_source(copy);
	block->can_use_kernel = block->can_use_kernel && request->gpu &&
				request->gpu == block->first->gpu && kernel_can_copy(copy);
	if (request->gpu) {
		block->gpu = request->gpu;
		block->uploaded += copy_bytes(copy);
		block->untouched +=
			uploader_leaves_untouched(&block->worker->uploader, request, copy) ?
				copy_bytes(copy) :
				0;
	}
	return 0;
}

void block_survey(struct block *block)
{
	block->has_rows = block->can_scatter = block->can_use_cufile = true;
	block->is_aligned = block->can_use_kernel = true;
	block_copies(block, survey);
}

int block_open(const struct block *block)
{
	return io_open(block->worker->io, block->unit->store->file, block->err);
}

int block_probe(struct block *block, const struct pages *pages)
{
	TRY(block_open(block));
	block->cold = io_cold_pages(block->worker->io, block->base, pages);
	block->probed = true;
	return 0;
}

bool block_bypasses_page_cache(const struct block *block)
{
	return block->worker->io->direct && pages_bytes(&block->cold);
}

static int decode(struct block *block, struct pages *pages, const struct pages *valid)
{
	const struct store *store = block->unit->store;
	const struct chain_reader reader = worker_chain_reader(block->worker);
	struct span spans[SLOT_PAGES / 2];
	size_t count = 0;

	pages_widen(pages, store->codec->grain, 0);
	pages_subtract(pages, valid);
	for (uint64_t begin, end = 0; pages_next_run(pages, &begin, &end);)
		spans[count++] = (struct span){ block->base + begin, end - begin,
						slot_data(block->slot) + begin };
	if (store->codec->has_base)
		return chain_decode(&reader, store, spans, count, block->err);
	return store_read(store, block->worker->io, spans, count, block->err);
}

int block_fill(struct block *block, struct pages *pages, const struct pages *valid)
{
	if (block->unit->store->codec)
		return decode(block, pages, valid);
	if (!block->probed)
		TRY(block_probe(block, pages));
	return io_fill(block->worker->io, block->base, slot_data(block->slot), pages, &block->cold,
		       valid, block->err);
}

int block_checked(const struct block *block, int rc)
{
	TRY(io_check(block->worker->io, block->err));
	return rc;
}

int block_numa_node(const struct block *block)
{
	return block->gpu ? gpu_numa_node(block->gpu) : -1;
}

bool block_gives_little(const struct block *block, const struct pages *read)
{
	return !block->gpu && block->bytes < pages_bytes(read) / 4 && pages_bytes(read) > MIB;
}

int block_copy_to_host(const struct block *block, const struct tensor *tensor, struct copy *copy,
		       const struct frame *frame, struct host_frame *decoded)
{
	bool overflowed = false;

	convert_watch(block->worker->transfer->catalog->refuses_overflow ? &overflowed : NULL);
	if (frame)
		host_decode(decoded, frame, copy);
	else
		host_copy(copy);
	convert_watch(NULL);
	if (!overflowed)
		return 0;
	return error_set(block->err, ERANGE,
			 "%s: tensor '%s': a finite value would become infinite as %s; "
			 "name the tensor in keep, or choose another dtype",
			 block->worker->transfer->catalog->path, tensor->stored_name,
			 dtypes[tensor->dtype].name);
}

struct delivery {
	struct block *block;
	upload_fn *upload;
};

static int deliver(void *arg, const struct request *request, struct copy *copy)
{
	const struct delivery *delivery = arg;
	struct block *block = delivery->block;

	copy->from += (uintptr_t)slot_data(block->slot);
	if (request->gpu)
		return delivery->upload(&block->worker->uploader, request, copy, block->err);
	return block_copy_to_host(block, request->tensor, copy, NULL, NULL);
}

int block_deliver(struct block *block, upload_fn *upload)
{
	return unit_copies(block->worker->plan, block->unit, block->base, block->size, deliver,
			   &(struct delivery){ block, upload });
}
