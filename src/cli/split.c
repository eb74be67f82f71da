#include "cli/split.h"

static int apply_rule(struct split *split, const char *rule, const struct catalog *catalog,
		      struct ckptfs_error *err)
{
	AUTO_FREE char *glob = strdup(rule);
	bool matched = false, from_end;
	char *equals;
	uint64_t number;

	if (!glob)
		return error_no_memory(err);
	equals = strrchr(glob, '=');
	if (!equals)
		return error_set(err, EINVAL, "--split: '%s' is not GLOB=DIM", rule);
	*equals = '\0';
	from_end = equals[1] == '-';
	TRY(parse_number("--split", equals + 1 + from_end, from_end, CKPTFS_MAX_DIMS, &number,
			 err));
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		int dim = from_end ? tensor->ndim - (int)number : (int)number;

		if (!glob_matches(glob, tensor->name))
			continue;
		matched = true;
		if (split->dims[i] >= 0 || !tensor->ndim)
			continue;
		if (dim < 0 || dim >= tensor->ndim)
			return tensor_error(err, EINVAL, catalog->path, tensor,
					    "--split %s: it has only %d dimensions", rule,
					    tensor->ndim);
		split->dims[i] = dim;
	}
	return matched ? 0 :
			 error_set(err, EINVAL, "%s: --split %s matches nothing", catalog->path,
				   rule);
}

int split_parse(struct split *split, const struct args *args, const struct catalog *catalog,
		struct ckptfs_error *err)
{
	const char *ways = args_flag(args, "ways"), *rule;
	uint64_t number = 1;

	if (!ways != !args_flag(args, "split"))
		return error_set(err, EINVAL, "--ways and --split go together");
	if (ways)
		TRY(parse_number("--ways", ways, 1, 1U << 20, &number, err));
	split->ways = (int64_t)number;
	split->dims = calloc(catalog->tensors.count + 1, sizeof(*split->dims));
	if (!split->dims)
		return error_no_memory(err);
	for (size_t i = 0; i < catalog->tensors.count; i++)
		split->dims[i] = -1;
	for (size_t at = 0; (rule = args_next(args, "split", &at));)
		TRY(apply_rule(split, rule, catalog, err));
	return 0;
}

void split_box(const struct split *split, const struct tensor *tensor, int64_t rank,
	       struct box *box)
{
	int dim = split->dims[tensor->index];

	box_set(box, tensor->ndim, NULL, tensor->shape);
	if (dim >= 0)
		ckptfs_shard(tensor->shape[dim], rank, split->ways, &box->start[dim],
			     &box->size[dim]);
}

void split_free(struct split *split)
{
	free(split->dims);
}
