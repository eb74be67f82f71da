#include "format/format.h"

#include "format/dcp/zstd_item.h"
#include "format/faults.h"
#include "format/list.h"
#include "format/model/assets.h"
#include "format/model/config.h"
#include "format/model/loader.h"
#include "format/torch/file.h"
#include "format/torch/text.h"

static int add_assets(struct catalog *catalog, const struct listing *folder,
		      const struct ckptfs_options *options, struct ckptfs_error *err)
{
	if (options && options->assets) {
		const struct asset *metadata = catalog_asset(catalog, METADATA_ASSET);

		catalog->assets.count = 0;
		table_free(&catalog->asset_names);
		if (metadata)
			TRY(catalog_add_asset(catalog, METADATA_ASSET, &metadata->bytes, err));
		return assets_add_from(catalog, catalog, options->assets, err);
	}
	if (catalog->reader->holds_assets)
		return 0;
	return assets_add_nearby(catalog, catalog, folder, err);
}

/* What follows the scan. `folder` is NULL for a file. */
static int finish(struct catalog *catalog, const struct listing *folder,
		  const struct ckptfs_options *options, struct ckptfs_error *err)
{
	const struct format *format = catalog->reader;

	if (format->open_bases)
		TRY(format->open_bases(catalog, format_open, options && options->defers_base, err));
	/* The files were recorded one by one; this shows that they all stood at one moment. */
	if (!catalog->mount_generation)
		TRY(catalog_check(catalog, err));
	if (options && options->only_tensors)
		return catalog_seal(catalog, NULL, err);
	TRY(add_assets(catalog, folder, options, err));
	TRY(config_follow_dtype(catalog, options, err));
	TRY(catalog_seal(catalog, options, err));
	TRY(unsupported_check(catalog, err));
	return format->check_selected ? format->check_selected(catalog, err) : 0;
}

int format_open(const char *path, const struct ckptfs_options *options,
		const struct file_guard *guard, struct catalog **out, struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	CLEANUP(survey_free) struct survey survey = { 0 };
	AUTO_FREE char *absolute = NULL, *snapshot = NULL;
	struct stat status;
	bool is_folder;

	ONE_LOOK;
	TRY(path_stat(path, &status, err));
	TRY(path_absolute(path, &absolute, err));
	TRY(survey_named(absolute, &status.st_mode, &survey, err));
	is_folder = S_ISDIR(status.st_mode);
	survey.format = survey.format ?: survey.likely;
	/* A mount shows a hub cache or a run as the tree that it is. */
	if (!survey.format && !guard)
		TRY(loader_find_current(&survey.folder, &snapshot, err));
	if (snapshot) {
		survey_free(&survey);
		free(absolute);
		absolute = TAKE(snapshot);
		TRY(survey_folder(absolute, &survey, err));
	}
	if (!survey.format)
		return survey_refuse(absolute, status.st_mode, &survey, err);
	TRY(catalog_new(absolute, guard, &catalog, err));
	catalog->reader = survey.format;
	catalog->format = survey.format->name;
	TRY(survey.format->scan(catalog, is_folder ? &survey.members : NULL, err));
	TRY(finish(catalog, is_folder ? &survey.folder : NULL, options, err));
	*out = TAKE(catalog);
	return 0;
}

/* Adds the absolute path of a file, which must be of `*format` if that is known already. */
static int add_listed(const char *path, struct string_list *paths, const struct format **format,
		      struct ckptfs_error *err)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	AUTO_FREE char *absolute = NULL;

	TRY(path_absolute(path, &absolute, err));
	TRY(survey_file(absolute, &survey, err));
	if (!survey.format)
		return survey_refuse(absolute, S_IFREG, &survey, err);
	if (!survey.format->read_shard || (*format && *format != survey.format))
		return error_set(err, EINVAL,
				 "%s: a list must be all safetensors or all torch.save files",
				 absolute);
	*format = survey.format;
	return names_add(paths, absolute, err);
}

int format_open_files(const char *const *paths, size_t count, const struct ckptfs_options *options,
		      struct catalog **out, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list files = { 0 }, repeating = { 0 };
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	const struct format *format = NULL;

	ONE_LOOK;
	if (count == 1)
		return format_open(paths[0], options, NULL, out, err);
	for (size_t i = 0; i < count; i++)
		TRY(add_listed(paths[i], &files, &format, err));
	if (!format)
		return error_set(err, EINVAL, "the list of files is empty");
	TRY(catalog_new(files.items[0], NULL, &catalog, err));
	catalog->reader = format;
	catalog->format = format->name;
	TRY(list_scan(catalog, format, &files, &repeating, err));
	TRY(finish(catalog, NULL, options, err));
	for (size_t i = 0; i < repeating.count; i++)
		TRY(list_check_repeats(catalog, format, repeating.items[i], err));
	*out = TAKE(catalog);
	return 0;
}

int format_render_blob(const struct source *blob, struct buf *text, struct ckptfs_error *err)
{
	CLEANUP(zstd_source_close) struct source content = { 0 };
	CLEANUP(torch_file_free) struct torch_file file = { 0 };
	struct allowance allowance;

	TRY(zstd_source_unwrap(&blob, &content, err));
	TRY(torch_file_read(&file, blob, err));
	allowance = allowance_of(&file.pickle);
	return pickle_text(&file.pickle, file.pickle.root, &allowance, text, err);
}
