#include "engine/warm.h"

int warm_checkpoint(struct engine *engine, const struct catalog *catalog, enum keep keep,
		    struct progress *progress, struct tally *tally, struct ckptfs_error *err)
{
	AUTO_FREE struct request *requests = calloc(catalog->tensors.count + 1, sizeof(*requests));
	struct transfer transfer = { .engine = engine,
				     .catalog = catalog,
				     .requests = requests,
				     .keep = keep,
				     .discard = true,
				     .progress = progress,
				     .tally = tally };

	if (!requests)
		return error_no_memory(err);
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		if (tensor->tied_to != tensor)
			continue;
		requests[transfer.count++].tensor = tensor;
		progress->total += tensor_bytes(tensor);
	}
	return transfer_run(&transfer, err);
}
