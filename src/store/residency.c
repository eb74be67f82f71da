#include "store/residency.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/memory.h"

/* A range this long is most of a block, so its neighbours are probably wanted too. */
#define LONG_RANGE (2 * MIB + 512 * KIB)

/* The same on every architecture, and newer than the oldest headers that we build with. */
#define CACHESTAT_CALL 451

void residency_open(struct residency *residency, int fd, uint64_t file_size)
{
	*residency = (struct residency){ .open = true, .fd = fd, .file_size = file_size };
}

static bool is_all_resident(const struct residency *residency, uint64_t begin, uint64_t end)
{
	uint64_t page_size = (uint64_t)getpagesize();
	struct {
		uint64_t offset, length;
	} range = { begin, MAX(MIN(end, residency->file_size), begin + 1) - begin };
	struct {
		uint64_t cached, others[4];
	} counts = { 0 };

	return !syscall(CACHESTAT_CALL, residency->fd, &range, &counts, 0) &&
	       counts.cached == div_up(begin + range.length, page_size) - begin / page_size;
}

static void map_once(struct residency *residency)
{
	uint64_t beyond = round_up(residency->file_size, SLOT_SIZE) + SLOT_SIZE;
	unsigned char claimed;
	void *map;

	if (residency->map_size)
		return;
	residency->map_size = beyond + SLOT_SIZE;
	map = mmap(NULL, residency->map_size, PROT_READ, MAP_SHARED, residency->fd, 0);
	residency->map = map == MAP_FAILED ? NULL : map;
	/* Of a file that we neither own nor may write, the kernel claims that every page is in. */
	residency->hidden =
		!residency->map || mincore(residency->map + beyond, 1, &claimed) || claimed & 1;
}

void residency_close(struct residency *residency)
{
	if (residency->map)
		munmap(residency->map, residency->map_size);
	*residency = (struct residency){ 0 };
}

void residency_remove(struct residency *residency, uint64_t base, struct pages *pages)
{
	uint64_t page_size = (uint64_t)getpagesize(), first, end = 0, start;
	int shift = __builtin_ctzll(page_size);
	unsigned char flags[SLOT_PAGES + 1];

	if (!residency->open || residency->hidden || base > residency->file_size ||
	    !pages_next_run(pages, &first, &end))
		return;
	end = pages_end(pages);
	if (!residency->map && is_all_resident(residency, base + first, base + end)) {
		*pages = (struct pages){ 0 };
		return;
	}
	map_once(residency);
	start = round_down(base + first, page_size);
	if (residency->hidden || mincore(residency->map + start, base + end - start, flags))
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

	/* With 64 KiB pages, the kernel's huge page has 512 MiB. */
	if (!residency->map || length < LONG_RANGE || getpagesize() != 4 * KIB)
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
