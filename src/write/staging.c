#include "write/staging.h"

#include <sys/mman.h>

#include "base/memory.h"
#include "write/recall.h"

/* Of the machine's memory. The ranks on it each have a limit, but they share this. */
#define RESERVE_SHARE 8

int ckptfs_staging_new(uint64_t limit, const struct ckptfs_options *options,
		       struct ckptfs_staging **out, struct ckptfs_error *err)
{
	AUTO_FREE struct ckptfs_staging *staging = malloc(sizeof(*staging));

	if (!staging)
		return error_no_memory(err);
	*staging = (struct ckptfs_staging){ .lock = PTHREAD_MUTEX_INITIALIZER,
					    .changed = PTHREAD_COND_INITIALIZER,
					    .limit = limit };
	TRY(engine_new(options ? &options->engine : NULL, 0, &staging->engine, err));
	engine_hold_gpus(staging->engine);
	*out = TAKE(staging);
	return 0;
}

uint64_t ckptfs_staging_size(struct ckptfs_staging *staging)
{
	LOCKED(&staging->lock);
	return staging->mapped;
}

void ckptfs_staging_free(struct ckptfs_staging *staging)
{
	if (!staging)
		return;
	for (struct tray *tray; (tray = SLIST_FIRST(&staging->empty)); free(tray)) {
		SLIST_REMOVE_HEAD(&staging->empty, link);
		if (tray->pinned_by)
			gpu_unpin(tray->pinned_by, tray->data);
		munmap(tray->data, tray->size);
	}
	for (size_t i = 0; i < staging->scratches.count; i++)
		gpu_free(staging->scratches.items[i].gpu, staging->scratches.items[i].address);
	free(staging->scratches.items);
	recall_free(staging->recall);
	engine_free(staging->engine);
	free(staging);
}

/* In whole huge pages. A child gets none of it, so that no page is copied under a DMA. */
static uint8_t *map_pages(uint64_t size)
{
	uint8_t *map = mmap(NULL, size + HUGE_PAGE, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint64_t skip = round_up((uintptr_t)map, HUGE_PAGE) - (uintptr_t)map;

	if (map == MAP_FAILED)
		return NULL;
	if (skip)
		munmap(map, skip);
	munmap(map + skip + size, HUGE_PAGE - skip);
	madvise(map + skip, size, MADV_HUGEPAGE);
	madvise(map + skip, size, MADV_DONTFORK);
	return map + skip;
}

static bool can_spare(uint64_t size)
{
	struct memory_status memory = memory_status();

	return memory.available >= memory.total / RESERVE_SHARE + size;
}

static struct tray *add_tray(struct ckptfs_staging *staging, uint64_t least, uint64_t wanted)
{
	uint64_t size = MIN(round_up(MAX(least, MIN(wanted, TRAY_SIZE)), HUGE_PAGE),
			    round_down(staging->limit - staging->mapped, HUGE_PAGE));
	AUTO_FREE struct tray *tray = NULL;

	if (size < least || !can_spare(size) || !(tray = calloc(1, sizeof(*tray))) ||
	    !(tray->data = map_pages(size)))
		return NULL;
	tray->size = size;
	staging->mapped += size;
	return TAKE(tray);
}

struct tray *staging_take(struct ckptfs_staging *staging, uint64_t least, uint64_t wanted)
{
	struct tray *tray = SLIST_FIRST(&staging->empty);

	if (tray)
		SLIST_REMOVE_HEAD(&staging->empty, link);
	else
		tray = add_tray(staging, least, wanted);
	if (tray) {
		tray->used = 0;
		tray->users = 1;
	}
	return tray;
}

void staging_release(struct ckptfs_staging *staging, struct tray *tray)
{
	if (tray && --tray->users == 0) {
		SLIST_INSERT_HEAD(&staging->empty, tray, link);
		pthread_cond_broadcast(&staging->changed);
	}
}

bool tray_pin(struct tray *tray, struct gpu *gpu)
{
	if (tray->pinned_by)
		return true;
	/* Faults taken here run side by side. Those that the driver takes hold its lock. */
	for (uint64_t at = round_up(tray->used, IO_ALIGN); at < tray->size; at += IO_ALIGN)
		((volatile uint8_t *)tray->data)[at] = 0;
	if (gpu_pin(gpu, tray->data, tray->size))
		tray->pinned_by = gpu;
	return tray->pinned_by;
}

uint64_t staging_scratch(struct ckptfs_staging *staging, struct gpu *gpu, uint64_t size)
{
	struct scratch *scratch;

	LOCKED(&staging->lock);
	for (size_t i = 0; i < staging->scratches.count; i++)
		if (staging->scratches.items[i].gpu == gpu)
			return staging->scratches.items[i].address;
	scratch = ARRAY_PUSH(&staging->scratches);
	if (!scratch)
		return 0;
	scratch->gpu = gpu;
	if (gpu_has_kernels(gpu))
		gpu_alloc(gpu, size, &scratch->address, NULL);
	return scratch->address;
}
