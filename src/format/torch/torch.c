/* torch.save: one file, shards with an index, or a file for each rank. */
#include <fnmatch.h>

#include "format/folder.h"
#include "format/ranks.h"
#include "format/torch/entries.h"
#include "format/torch/file.h"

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

static bool lies_in(const struct tensor *tensor, const struct store *store,
		    const struct zip_member *member)
{
	for (size_t i = 0; i < tensor->chunks.count; i++) {
		const struct item *item = &tensor->chunks.items[i].item;

		if (item->store == store && item->offset - member->data < member->size)
			return true;
	}
	return false;
}

/* Reports a damaged member once for each tensor in it, or else once. */
static void report(const struct catalog *catalog, const struct store *store,
		   const struct zip_member *member, const struct ckptfs_error *fault,
		   void (*damaged)(void *arg, const struct ckptfs_error *fault), void *arg)
{
	bool reported = false;

	for (size_t i = 0; member->data && i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		struct ckptfs_error named;

		if (!lies_in(tensor, store, member))
			continue;
		named = *fault;
		blame_entry(&named, -fault->code, store->file->path, "tensor", tensor->name);
		damaged(arg, &named);
		reported = true;
	}
	if (!reported)
		damaged(arg, fault);
}

static int verify_file(const struct catalog *catalog, const struct catalog_file *file,
		       void (*damaged)(void *arg, const struct ckptfs_error *fault), void *arg,
		       struct ckptfs_error *err)
{
	AUTO_CLOSE int fd = file_open(&file->file, err);
	struct source source = source_of_file(&file->file, fd);
	CLEANUP(torch_file_free) struct torch_file archive = { 0 };

	TRY(fd);
	TRY(torch_file_read(&archive, &source, err));
	for (size_t i = 0; i < archive.zip.count; i++) {
		struct ckptfs_error fault;
		int rc = zip_verify(&archive.zip, &archive.zip.members[i], &fault);

		if (is_bad_content(rc))
			report(catalog, &file->store, &archive.zip.members[i], &fault, damaged,
			       arg);
		else if (rc < 0)
			return error_set(err, -rc, "%s", fault.message);
	}
	return 0;
}

static int verify(const struct catalog *catalog,
		  void (*damaged)(void *arg, const struct ckptfs_error *fault), void *arg,
		  struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct catalog_file *file = catalog->files.items[i];

		if (file->role != FILE_ASSET && !has_suffix(file->file.path, ".json"))
			TRY(verify_file(catalog, file, damaged, arg, err));
	}
	return 0;
}

const struct format format_torch = {
	.name = "torch",
	.probe_file = torch_file_probe,
	.probe_folder = probe_folder,
	.scan = scan,
	.read_shard = torch_add_entries,
	.verify = verify,
};
