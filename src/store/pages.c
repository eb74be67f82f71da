#include "store/pages.h"

#define WORDS (SLOT_PAGES / 64)

void pages_add(struct pages *pages, uint64_t begin, uint64_t end)
{
	uint64_t stop = div_up(end, IO_ALIGN);

	for (uint64_t page = begin / IO_ALIGN; page < stop;) {
		uint64_t count = MIN(64 - page % 64, stop - page);

		pages->bits[page / 64] |= ~0ULL >> (64 - count) << page % 64;
		page += count;
	}
}

void pages_unite(struct pages *pages, const struct pages *other)
{
	for (size_t i = 0; i < WORDS; i++)
		pages->bits[i] |= other->bits[i];
}

void pages_subtract(struct pages *pages, const struct pages *other)
{
	for (size_t i = 0; i < WORDS; i++)
		pages->bits[i] &= ~other->bits[i];
}

uint64_t pages_bytes(const struct pages *pages)
{
	uint64_t count = 0;

	for (size_t i = 0; i < WORDS; i++)
		count += (uint64_t)__builtin_popcountll(pages->bits[i]);
	return count * IO_ALIGN;
}

/* The first page from `page` on that is in the set, or out of it; SLOT_PAGES if none. */
static uint64_t seek(const struct pages *pages, uint64_t page, bool in)
{
	for (; page < SLOT_PAGES; page = round_down(page, 64) + 64) {
		uint64_t word =
			(in ? pages->bits[page / 64] : ~pages->bits[page / 64]) >> page % 64;

		if (word)
			return page + (uint64_t)__builtin_ctzll(word);
	}
	return SLOT_PAGES;
}

bool pages_next_run(const struct pages *pages, uint64_t *begin, uint64_t *end)
{
	uint64_t first = seek(pages, *end / IO_ALIGN, true);

	if (first == SLOT_PAGES)
		return false;
	*begin = first * IO_ALIGN;
	*end = seek(pages, first, false) * IO_ALIGN;
	return true;
}

uint64_t pages_end(const struct pages *pages)
{
	uint64_t begin, end = 0;

	while (pages_next_run(pages, &begin, &end))
		continue;
	return end;
}

void pages_widen(struct pages *pages, uint64_t grain, uint64_t gap)
{
	const struct pages before = *pages;

	for (uint64_t begin, end = 0, last = 0; pages_next_run(&before, &begin, &end); last = end)
		pages_add(pages, last && begin - last <= gap ? last : round_down(begin, grain),
			  round_up(end, grain));
}
