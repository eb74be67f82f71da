#include "engine/order.h"

static void add_tally(struct tally *to, const struct tally *counts)
{
	to->disk += counts->disk;
	to->page_cache += counts->page_cache;
	to->cache += counts->cache;
	to->delivered += counts->delivered;
	to->uploaded += counts->uploaded;
	to->paths |= counts->paths;
}

void transfer_count(const struct transfer *transfer, struct tally *counts)
{
	add_tally(&transfer->engine->tally, counts);
	if (transfer->tally)
		add_tally(transfer->tally, counts);
	*counts = (struct tally){ 0 };
}
