#include "engine/residency.h"

#include <sys/mman.h>

void residency_open(struct residency *residency, int fd, uint64_t file_size)
{
	uint64_t beyond = round_up(file_size, SLOT_SIZE) + SLOT_SIZE;
	unsigned char claimed = 1;
	void *map;

	*residency = (struct residency){ .map_size = beyond + SLOT_SIZE, .file_size = file_size };
	map = mmap(NULL, residency->map_size, PROT_NONE, MAP_PRIVATE, fd, 0);
	if (map == MAP_FAILED)
		return;
	residency->map = map;
	/* Of a file that we neither own nor may write, the kernel claims that every page is in. */
	if (mincore(residency->map + beyond, 1, &claimed) || claimed & 1)
		residency_close(residency);
}

void residency_close(struct residency *residency)
{
	if (residency->map)
		munmap(residency->map, residency->map_size);
	residency->map = NULL;
}

void residency_remove(const struct residency *residency, uint64_t base, struct pages *pages)
{
	uint64_t page_size = (uint64_t)getpagesize(), first, end = 0, unused, start;
	int shift = __builtin_ctzll(page_size);
	unsigned char flags[SLOT_PAGES + 1];

	if (!residency->map || base > residency->file_size || !pages_next_run(pages, &first, &end))
		return;
	while (pages_next_run(pages, &unused, &end))
		continue;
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
