/* torch.save: one file, shards with an index, or a file for each rank. */
#include <fnmatch.h>

#include "format/folder.h"
#include "format/settle.h"
#include "format/torch/entries.h"
#include "format/torch/file.h"
#include "format/torch/verify.h"

#define RANK_PREFIX "model_world_size_"

/* Of a file named as verl does, model_world_size_W_rank_R.pt; 0 for any other. */
static unsigned long world_size(const char *name)
{
	if (fnmatch(RANK_PREFIX "[0-9]*_rank_*[0-9].pt", name, FNM_CASEFOLD))
		return 0;
	return strtoul(name + strlen(RANK_PREFIX), NULL, 10);
}

static int probe_folder(const struct listing *folder, struct string_list *members,
			struct ckptfs_error *err)
{
	int found = index_probe(folder, ".bin", members, err);
	const char *name;

	if (found)
		return found;
	for (size_t i = 0; i < folder->names.count; i++)
		if (world_size(folder->names.items[i]))
			TRY(names_add(members, folder->names.items[i], err));
	name = names_find(&folder->names, "pytorch_model.bin") ?:
		       names_find(&folder->names, "diffusion_pytorch_model.bin");
	if (name && !members->count)
		TRY(names_add(members, name, err));
	return members->count > 0;
}

/* An item's `kind` is the CRC of its storage, if it has one. Views may share that and differ. */
static int copies_match(struct ranks *ranks, const struct tensor *tensor, const struct chunk *a,
			const struct chunk *b, struct ckptfs_error *err)
{
	const struct layout *left = a->layout, *right = b->layout;
	uint64_t reach;

	if (left->fixups != right->fixups ||
	    memcmp(left->strides, right->strides, (size_t)tensor->ndim * sizeof(int64_t)) != 0 ||
	    strides_reach(tensor->stored, tensor->ndim, a->size, left->strides, &reach) < 0)
		return 0;
	if (reach > SMALL_ITEM && a->item.kind && a->item.kind == b->item.kind &&
	    a->item.length == b->item.length)
		return 1;
	return items_match(&ranks->comparer, &a->item, &b->item, reach, err);
}

static int scan_ranks(struct catalog *catalog, const struct string_list *members,
		      struct ckptfs_error *err)
{
	CLEANUP(ranks_free) struct ranks ranks = { .catalog = catalog, .match = copies_match };
	int rc;

	catalog->state = &ranks;
	rc = shards_scan(catalog, members, torch_merge_entries, err);
	catalog->state = NULL;
	return rc ?: ranks_settle(&ranks, err);
}

static int scan(struct catalog *catalog, const struct string_list *members,
		struct ckptfs_error *err)
{
	unsigned long ranks = members ? world_size(members->items[0]) : 0;

	if (!ranks)
		return shards_scan(catalog, members, torch_add_entries, err);
	if (world_size(members->items[members->count - 1]) != ranks)
		return error_set(err, EBADMSG, "%s: it mixes two saves, of %s and of %s",
				 catalog->path, members->items[0],
				 members->items[members->count - 1]);
	if (members->count < ranks)
		return error_set(err, EINPROGRESS,
				 "%s: shards are missing: it has %zu of %lu ranks", catalog->path,
				 members->count, ranks);
	return scan_ranks(catalog, members, err);
}

const struct format format_torch = {
	.name = "torch",
	.probe_file = torch_file_probe,
	.probe_folder = probe_folder,
	.suffixes = { ".pt", ".pth", ".ckpt", ".bin" },
	.near_magic = "PK\3\4",
	.shard_suffix = ".bin",
	.scan = scan,
	.read_shard = torch_add_entries,
	.after_head = torch_file_directory_range,
	.has_crcs = true,
	.verify = torch_verify,
};
