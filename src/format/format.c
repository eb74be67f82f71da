#include "format/format.h"

#include "format/faults.h"
#include "format/folder.h"
#include "format/foreign.h"
#include "format/index.h"
#include "format/list.h"
#include "format/model/assets.h"
#include "format/model/config.h"
#include "format/model/loader.h"
#include "format/pack/delta.h"

/* In order of precedence. */
static const struct format *const formats[] = { &format_mount, &format_dcp,
						&format_pack,  &format_safetensors,
						&format_torch, &format_deepspeed };

static bool is_zip(const uint8_t *head, size_t len)
{
	return len >= 4 && !memcmp(head, "PK\3\4", 4);
}

/* The format whose reader can best say what is wrong with a file that is named like weights. */
static const struct format *format_by_name(const char *path, const uint8_t *head, size_t len)
{
	static const char *const torch_suffixes[] = { ".pt", ".pth", ".ckpt", ".bin" };
	bool stands_in = stand_in_kind(head, len);

	if (has_suffix(path, ".safetensors"))
		return is_zip(head, len) ? &format_torch : &format_safetensors;
	if (has_suffix(path, ".pack") && stands_in)
		return &format_pack;
	for (size_t i = 0; i < COUNT_OF(torch_suffixes); i++)
		if (has_suffix(path, torch_suffixes[i]) && (stands_in || is_zip(head, len)))
			return &format_torch;
	return NULL;
}

static int survey_file(const char *path, struct survey *survey, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io io = { 0 };
	uint8_t head[HEAD_SIZE];
	struct source source;
	struct file file;
	size_t len;

	/* A DCP data file begins like a torch.save file, but holds only parts of tensors. */
	if (has_suffix(path, ".distcp"))
		return 0;
	TRY(file_find(&file, path, &io, err));
	source = source_of_file(&file, &io);
	len = MIN(sizeof(head), file.id.size);
	TRY(source_read(&source, head, len, 0, err));
	for (size_t i = 0; i < COUNT_OF(formats) && !survey->format; i++)
		if (formats[i]->probe_file && formats[i]->probe_file(head, len, file.id.size))
			survey->format = formats[i];
	if (!survey->format)
		survey->format = format_by_name(path, head, len);
	if (!survey->format) {
		survey->foreign = foreign_file_kind(head, len);
		survey->likely = is_zip(head, len) ? &format_torch : NULL;
	}
	return 0;
}

static const struct format *format_of_index(const char *name)
{
	if (is_index_name(name, ".safetensors"))
		return &format_safetensors;
	return is_index_name(name, ".bin") ? &format_torch : NULL;
}

/* Where there is a config, its loader decides among the formats that come in shards. */
static int survey_model(struct survey *survey, struct ckptfs_error *err)
{
	int found = loader_probe(&survey->folder, &survey->members, err);
	const char *name = found > 0 ? survey->members.items[0] : NULL;

	if (name)
		survey->format = format_of_index(basename(name))  ?:
					 has_suffix(name, ".bin") ? &format_torch :
								    &format_safetensors;
	return found;
}

static struct span whole_file(const uint8_t *head, size_t len, uint64_t file_size)
{
	(void)head, (void)len;
	return (struct span){ .length = file_size };
}

/* A server is asked at once for the small files that probes and the search for assets read. */
static int read_folder(struct listing *folder, const char *path, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list names = { 0 };

	TRY(listing_read(folder, path, err));
	for (size_t i = 0; path_is_url(path) && i < folder->names.count; i++) {
		const char *name = folder->names.items[i];

		if (format_is_description(name) || has_suffix(name, ".metadata") ||
		    has_suffix(name, "config.json"))
			TRY(names_add(&names, name, err));
	}
	path_expect(path, &names, whole_file);
	return 0;
}

static int survey_folder(const char *path, struct survey *survey, struct ckptfs_error *err)
{
	const struct listing unread = { .path = path };

	for (size_t i = 0; i < COUNT_OF(formats); i++) {
		int found = 0;

		/* A mount is known without a listing, which makes its daemon size each view. */
		if (i == 1)
			TRY(read_folder(&survey->folder, path, err));
		if (i && formats[i]->read_shard && !formats[i - 1]->read_shard)
			found = survey_model(survey, err);
		found = found ?:
				formats[i]->probe_folder(i ? &survey->folder : &unread,
							 &survey->members, err);
		if (found > 0) {
			survey->format = survey->format ?: formats[i];
			return 0;
		}
		string_list_free(&survey->members);
		TRY(found);
	}
	survey->foreign = foreign_folder_kind(&survey->folder);
	return 0;
}

static int survey_path(const char *path, mode_t mode, struct survey *survey,
		       struct ckptfs_error *err)
{
	if (S_ISDIR(mode))
		return survey_folder(path, survey, err);
	return S_ISREG(mode) ? survey_file(path, survey, err) : 0;
}

int format_survey(const char *path, struct survey *survey, struct ckptfs_error *err)
{
	struct stat status;

	*survey = (struct survey){ 0 };
	TRY(path_stat(path, &status, err));
	return format_is_temporary(basename(path)) ? 0 :
						     survey_path(path, status.st_mode, survey, err);
}

void survey_free(struct survey *survey)
{
	string_list_free(&survey->members);
	listing_free(&survey->folder);
	*survey = (struct survey){ 0 };
}

bool format_is_description(const char *name)
{
	return format_of_index(name) || !strcmp(name, ".metadata");
}

/* A path to a description stands for what that describes, and is cut down to its folder. */
static int survey_named(char *path, mode_t *mode, struct survey *survey, struct ckptfs_error *err)
{
	char *name = strrchr(path, '/') + 1;
	const struct format *indexed = format_of_index(name);

	if (!S_ISREG(*mode) || !format_is_description(name))
		return survey_path(path, *mode, survey, err);
	if (indexed)
		TRY(names_add(&survey->members, name, err));
	name[name - 1 == path ? 0 : -1] = '\0';
	*mode = S_IFDIR;
	if (!indexed)
		return survey_folder(path, survey, err);
	survey->format = indexed;
	/* The index may spell its shards in another case. */
	TRY(listing_read(&survey->folder, path, err));
	for (size_t i = 0; i < survey->folder.names.count; i++)
		TRY(names_add(&survey->members, survey->folder.names.items[i], err));
	return 0;
}

static int refuse_path(const char *path, mode_t mode, const struct survey *survey,
		       struct ckptfs_error *err)
{
	const char *why = "a safetensors, torch.save or pack file is expected";

	if (survey->foreign)
		return error_set(err, ENODATA, "%s: not a checkpoint that ckptfs reads: it is %s",
				 path, survey->foreign);
	if (listing_has(&survey->folder, "snapshots") && listing_has(&survey->folder, "blobs"))
		why = "it is a hub cache without refs/main; name a folder under snapshots/";
	else if (listing_has(&survey->folder, "model_index.json"))
		why = "it is a pipeline, in which each component's folder is a checkpoint";
	else if (listing_has(&survey->folder, "latest"))
		why = "its 'latest' is not a file that names one of its steps";
	else if (S_ISDIR(mode))
		why = "it has no DCP metadata, no index and no single set of weight files";
	else if (has_suffix(path, ".distcp") || has_suffix(path, ".metadata") ||
		 has_suffix(path, ".json"))
		why = "if it is part of one, name its folder";
	return error_set(err, ENODATA, "%s: not a checkpoint: %s", path, why);
}

static int add_assets(struct catalog *catalog, const struct format *format,
		      const struct listing *folder, const struct ckptfs_options *options,
		      struct ckptfs_error *err)
{
	if (options && options->assets) {
		const struct asset *metadata = catalog_asset(catalog, METADATA_ASSET);

		catalog->assets.count = 0;
		table_free(&catalog->asset_names);
		if (metadata)
			TRY(catalog_add_asset(catalog, METADATA_ASSET, &metadata->bytes, err));
		return assets_add_from(catalog, catalog, options->assets, err);
	}
	if (format->holds_assets)
		return 0;
	return assets_add_nearby(catalog, catalog, folder, err);
}

/* What follows the scan. `folder` is NULL for a file. */
static int finish(struct catalog *catalog, const struct format *format,
		  const struct listing *folder, const struct ckptfs_options *options,
		  struct ckptfs_error *err)
{
	if (!options || !options->defers_base)
		TRY(delta_open_chain(catalog, err));
	/* The files were recorded one by one; this shows that they all stood at one moment. */
	if (format != &format_mount)
		TRY(catalog_check(catalog, err));
	if (options && options->only_tensors)
		return catalog_seal(catalog, NULL, err);
	TRY(add_assets(catalog, format, folder, options, err));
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
		return refuse_path(absolute, status.st_mode, &survey, err);
	TRY(catalog_new(absolute, guard, &catalog, err));
	catalog->format = survey.format->name;
	TRY(survey.format->scan(catalog, is_folder ? &survey.members : NULL, err));
	TRY(finish(catalog, survey.format, is_folder ? &survey.folder : NULL, options, err));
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
		return refuse_path(absolute, S_IFREG, &survey, err);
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
	catalog->format = format->name;
	TRY(list_scan(catalog, format, &files, &repeating, err));
	TRY(finish(catalog, format, NULL, options, err));
	for (size_t i = 0; i < repeating.count; i++)
		TRY(list_check_repeats(catalog, format, repeating.items[i], err));
	*out = TAKE(catalog);
	return 0;
}

const struct format *format_of(const struct catalog *catalog)
{
	if (catalog->mount_generation)
		return &format_mount;
	for (size_t i = 0; i < COUNT_OF(formats); i++)
		if (!strcmp(formats[i]->name, catalog->format))
			return formats[i];
	return NULL;
}
