#include "analyze/weights.h"

#include <math.h>

#include "analyze/diff.h"

static bool is_weight(const struct tensor *tensor)
{
	return tensor->tied_to == tensor && dtypes[tensor->dtype].kind == DTYPE_FLOAT &&
	       strncmp(tensor->name, "optim", strlen("optim")) != 0 &&
	       !strstr(tensor->name, ".optim");
}

long double weights_norm(const struct catalog *catalog, const struct stats_list *list)
{
	long double squares = 0;
	uint64_t count = 0;

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct stats *stats = stats_of(list, catalog->tensors.items[i]);
		const struct moments *finite = &stats->values.finite;

		if (!is_weight(catalog->tensors.items[i]))
			continue;
		if (stats->values.nans || stats->values.infs)
			return NAN;
		squares += finite->squares + finite->mean * finite->mean * finite->count;
		count += finite->count;
	}
	return count ? sqrtl(squares) : NAN;
}

/* A final model has the names that DeepSpeed's steps have under "module.". */
static const struct tensor *counterpart(const struct catalog *before, const struct tensor *tensor,
					struct buf *name)
{
	name->len = 0;
	buf_puts(name, "module.");
	buf_add(name, tensor->name, tensor->name_len);
	return catalog_tensor(before, tensor->name, tensor->name_len) ?:
		       catalog_tensor(before, name->data ?: "", name->len);
}

int weights_distance(struct engine *engine, const struct catalog *catalog,
		     const struct catalog *before, struct progress *progress, long double *out,
		     struct ckptfs_error *err)
{
	CLEANUP(diff_free) struct diff diff = { engine, .catalogs = { catalog, before } };
	CLEANUP(buf_free) struct buf name = { 0 };

	*out = NAN;
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		struct diff_entry *entry;

		if (!is_weight(tensor))
			continue;
		entry = ARRAY_PUSH(&diff.entries);
		if (!entry)
			return error_no_memory(err);
		entry->tensors[0] = tensor;
		entry->tensors[1] = counterpart(before, tensor, &name);
	}
	TRY(buf_check(&name, err));
	return diff_measure(&diff, progress, out, err);
}
