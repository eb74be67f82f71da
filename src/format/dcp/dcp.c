/* PyTorch distributed checkpoints: which files make one, and whether its writer has finished. */
#include <fnmatch.h>
#include <stdio.h>

#include "catalog/nesting.h"
#include "format/dcp/item.h"
#include "format/dcp/metadata.h"
#include "format/folder.h"
#include "format/foreign.h"
#include "format/overwrite.h"
#include "format/settle.h"

/* Where Megatron and Lightning keep what is not sharded, such as the step and the arguments. */
static const char *const side_files[] = { "common.pt", "meta.pt" };

static bool is_rank_metadata(const char *name)
{
	return has_suffix(name, ".metadata") && !fnmatch("__[0-9]*", name, 0);
}

/* Data files alone make a checkpoint too: an unfinished one. */
static int probe_folder(const struct listing *folder, struct string_list *members,
			struct ckptfs_error *err)
{
	for (size_t i = 0; i < folder->names.count; i++) {
		const char *name = folder->names.items[i];
		AUTO_FREE char *path = NULL;

		if (!strcmp(name, ".metadata")) {
			/* Other programs keep a folder of this name. */
			path = path_join(folder->path, name);
			if (!path)
				return error_no_memory(err);
			if (!path_is_folder(path))
				TRY(names_add(members, name, err));
		} else if (has_suffix(name, ".distcp") || is_rank_metadata(name)) {
			TRY(names_add(members, name, err));
		}
	}
	for (size_t i = 0; members->count && i < COUNT_OF(side_files); i++)
		if (names_find(&folder->names, side_files[i]))
			TRY(names_add(members, side_files[i], err));
	return members->count > 0;
}

static int read_metadata(struct catalog *catalog, const char *name, struct ranks *ranks,
			 struct ckptfs_error *err)
{
	CLEANUP(pickle_free) struct pickle pickle = { 0 };
	AUTO_FREE char *path = path_join(catalog->path, name);
	struct catalog_file *file;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source;
	size_t known = catalog->files.count;
	uint8_t first = 0;
	int rc;

	if (!path)
		return error_no_memory(err);
	TRY(catalog_add_file(catalog, path, FILE_METADATA, &file, &io, err));
	source = source_of_file(&file->file, &io);
	TRY(source_read(&source, &first, MIN(source.size, 1), 0, err));
	if (first != 0x80)
		return refuse_content(&source, "DCP metadata", err);
	TRY(pickle_read(&pickle, &source, 0, source.size, err));
	rc = dcp_metadata_add(catalog, &pickle, path, ranks, err);
	/* If it applies, this is the true cause of a data file's being too short. */
	TRY(dcp_check_overwrite(catalog->path, catalog->files.items + known,
				catalog->files.count - known, &pickle, err));
	return rc;
}

/* A data file, __RANK_N.distcp, shows that a rank has begun. */
static int require_ranks(const struct catalog *catalog, const struct string_list *members,
			 struct ckptfs_error *err)
{
	for (size_t i = 0; i < members->count; i++) {
		const char *data = members->items[i];
		AUTO_FREE char *path = NULL;
		char name[40];

		if (fnmatch("__[0-9]*_*.distcp", data, 0))
			continue;
		snprintf(name, sizeof(name), "__%lu.metadata", strtoul(data + 2, NULL, 10));
		path = path_join(catalog->path, name);
		if (!path)
			return error_no_memory(err);
		if (!table_get(&catalog->file_paths, path, strlen(path)))
			return error_set(
				err, EINPROGRESS,
				"%s: it is missing: the rank that wrote %s has not finished", path,
				data);
	}
	return 0;
}

/* Nothing records the number of ranks, so a hole is the only sign of one that has not begun. */
static int require_coverage(struct catalog *catalog, struct ckptfs_error *err)
{
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		struct tensor *tensor = catalog->tensors.items[i];

		TRY(tensor_seal(catalog, tensor, err));
		if (tensor->has_holes)
			return tensor_error(err, EINPROGRESS, catalog->path, tensor,
					    "it has holes: a rank's metadata is missing");
	}
	return 0;
}

/* Each is one value, whose blob is the file. */
static int add_side_files(struct catalog *catalog, const struct string_list *members,
			  struct ckptfs_error *err)
{
	for (size_t i = 0; i < COUNT_OF(side_files); i++) {
		const char *name = side_files[i];
		struct catalog_file *file;
		struct value *value;

		if (!names_find(members, name) || catalog_value(catalog, name, strlen(name)) ||
		    catalog_tensor(catalog, name, strlen(name)))
			continue;
		TRY(folder_add_file(catalog, name, FILE_DATA, &file, NULL, err));
		TRY(catalog_add_value(catalog, file->file.path, name, strlen(name), &value, err));
		value->nesting = FLAT_NESTING;
		value->kind = VALUE_PICKLED;
		TRY(catalog_store_bytes(catalog, &file->store, 0, file->store.size, &value->blob,
					err));
	}
	return 0;
}

static int scan(struct catalog *catalog, const struct string_list *members,
		struct ckptfs_error *err)
{
	CLEANUP(ranks_free) struct ranks ranks = { .catalog = catalog, .match = dcp_copies_match };

	catalog->locate = dcp_locate;
	if (names_find(members, ".metadata")) {
		TRY(read_metadata(catalog, ".metadata", NULL, err));
		return add_side_files(catalog, members, err);
	}
	for (size_t i = 0; i < members->count; i++) {
		if (!is_rank_metadata(members->items[i]))
			continue;
		TRY(ranks_begin(&ranks, strtoul(members->items[i] + 2, NULL, 10), err));
		TRY(read_metadata(catalog, members->items[i], &ranks, err));
	}
	if (!catalog->files.count)
		return error_set(
			err, EINPROGRESS,
			"%s: it has no .metadata: the save has not finished, or a copy left "
			"that hidden file behind",
			catalog->path);
	TRY(require_ranks(catalog, members, err));
	TRY(ranks_settle(&ranks, err));
	return require_coverage(catalog, err);
}

const struct format format_dcp = {
	.name = "dcp",
	.probe_folder = probe_folder,
	.description = ".metadata",
	.data_suffix = ".distcp", /* it begins like a torch.save file, but holds parts of tensors */
	.scan = scan,
	.has_crcs = true,
	.verify = dcp_verify,
};
