#include "store/look.h"

#include <stdatomic.h>

#define LONGEST_LOOK (60 * NS_PER_S)

static _Thread_local uint64_t look_began;
static _Atomic uint64_t written_at;

uint64_t look_begin(uint64_t horizon)
{
	uint64_t outer = look_began;

	look_began = outer ?: horizon;
	return outer;
}

void look_end(const uint64_t *outer)
{
	look_began = *outer;
}

uint64_t look_horizon(void)
{
	uint64_t now = now_ns(), written = written_at;

	return MAX(MAX(look_began, now - MIN(now, look_began ? LONGEST_LOOK : NS_PER_S)), written);
}

void look_afresh(void)
{
	written_at = now_ns();
}
