#include "engine/residency.h"

#include <sys/mman.h>

#include "base/memory.h"

/* A range this long is most of a block, so its neighbours are probably wanted too. */
#define LONG_RANGE (2 * MIB + 512 * KIB)

void residency_open(struct residency *residency, int fd, uint64_t file_size)
{
	uint64_t beyond = round_up(file_size, SLOT_SIZE) + SLOT_SIZE;
	unsigned char claimed;
	void *map;

	*residency = (struct residency){ .map_size = beyond + SLOT_SIZE, .file_size = file_size };
	map = mmap(NULL, residency->map_size, PROT_READ, MAP_SHARED, fd, 0);
	if (map == MAP_FAILED)
		return;
	residency->map = map;
	/* Of a file that we neither own nor may write, the kernel claims that every page is in. */
	residency->visible = !mincore(residency->map + beyond, 1, &claimed) && !(claimed & 1);
}

void residency_close(struct residency *residency)
{
	if (residency->map)
		munmap(residency->map, residency->map_size);
	*residency = (struct residency){ 0 };
}

void residency_remove(const struct residency *residency, uint64_t base, struct pages *pages)
{
	uint64_t page_size = (uint64_t)getpagesize(), first, end = 0, start;
	int shift = __builtin_ctzll(page_size);
	unsigned char flags[SLOT_PAGES + 1];

	if (!residency->visible || base > residency->file_size ||
	    !pages_next_run(pages, &first, &end))
		return;
	end = pages_end(pages);
	start = round_down(base + first, page_size);
	if (mincore(residency->map + start, base + end - start, flags))
		return;
	for (uint64_t page = first / IO_ALIGN; page < end / IO_ALIGN; page++) {
		uint64_t offset = base + page * IO_ALIGN;
		uint64_t in =
			(flags[(offset - start) >> shift] & 1) | (offset >= residency->file_size);

		pages->bits[page / 64] &= ~(in << page % 64);
	}
}

/*
 * A fault under this advice reads the huge page around it, as one folio where the
 * filesystem can. Such pages come in faster than pread's small ones, and are read again twice as
 * fast. Failures are left for the pread that follows to find.
 */
void residency_load_huge(struct residency *residency, uint64_t offset, uint64_t length)
{
	uint64_t first = round_down(offset, HUGE_PAGE),
		 end = MIN(offset + length, residency->file_size);

	if (!residency->map || length < LONG_RANGE)
		return;
	if (!residency->huge_reads)
		residency->huge_reads =
			!madvise(residency->map, residency->map_size, MADV_HUGEPAGE) &&
			!madvise(residency->map, residency->map_size, MADV_RANDOM);
	for (uint64_t at = first; residency->huge_reads && at < end; at += HUGE_PAGE) {
		madvise(residency->map + at, 1, MADV_POPULATE_READ);
		madvise(residency->map + at, HUGE_PAGE, MADV_DONTNEED);
	}
}
