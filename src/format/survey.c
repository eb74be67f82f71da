#include "format/survey.h"

#include "format/foreign.h"
#include "format/model/loader.h"

static const struct format *format_by_suffix(const char *path)
{
	for (const struct format *const *it = formats; *it; it++)
		for (size_t i = 0; i < COUNT_OF((*it)->suffixes) && (*it)->suffixes[i]; i++)
			if (has_suffix(path, (*it)->suffixes[i]))
				return *it;
	return NULL;
}

static const struct format *format_by_near_magic(const uint8_t *head, size_t len)
{
	for (const struct format *const *it = formats; *it; it++) {
		const char *magic = (*it)->near_magic;

		if (magic && len >= strlen(magic) && !memcmp(head, magic, strlen(magic)))
			return *it;
	}
	return NULL;
}

/* A file that is named like weights goes to the reader that can best say what is wrong with it. */
static void survey_unknown(const char *path, const uint8_t *head, size_t len, struct survey *survey)
{
	const struct format *named = format_by_suffix(path),
			    *near = format_by_near_magic(head, len);

	if (named && (named->owns_suffixes || named == near || stand_in_kind(head, len))) {
		survey->format = near ?: named;
	} else {
		survey->foreign = foreign_file_kind(head, len);
		survey->likely = near;
	}
}

int survey_file(const char *path, struct survey *survey, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io io = { 0 };
	uint8_t head[HEAD_SIZE];
	struct source source;
	struct file file;
	size_t len;

	if (format_part_kind(path) == PART_DATA)
		return 0;
	TRY(file_find(&file, path, &io, err));
	source = source_of_file(&file, &io);
	len = MIN(sizeof(head), file.id.size);
	TRY(source_read(&source, head, len, 0, err));
	for (const struct format *const *it = formats; *it && !survey->format; it++)
		if ((*it)->probe_file && (*it)->probe_file(head, len, file.id.size))
			survey->format = *it;
	if (!survey->format)
		survey_unknown(path, head, len, survey);
	return 0;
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

		if (format_is_description(name) || format_part_kind(name) == PART_DESCRIPTION ||
		    has_suffix(name, "config.json"))
			TRY(names_add(&names, name, err));
	}
	path_expect(path, &names, whole_file);
	return 0;
}

/* Where there is a config, its loader decides among the formats that come in shards. */
static int survey_model(struct survey *survey, struct ckptfs_error *err)
{
	int found = loader_probe(&survey->folder, &survey->members, err);

	if (found > 0)
		survey->format = format_of_weights(survey->members.items[0]);
	return found;
}

int survey_folder(const char *path, struct survey *survey, struct ckptfs_error *err)
{
	const struct listing unread = { .path = path }, *folder = &unread;
	bool asked_loader = false;

	for (const struct format *const *it = formats; *it; it++) {
		int found = 0;

		if (folder == &unread && !(*it)->needs_no_names) {
			TRY(read_folder(&survey->folder, path, err));
			folder = &survey->folder;
		}
		if ((*it)->shard_suffix && !asked_loader) {
			found = survey_model(survey, err);
			asked_loader = true;
		}
		found = found ?: (*it)->probe_folder(folder, &survey->members, err);
		if (found > 0) {
			survey->format = survey->format ?: *it;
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

int survey_named(char *path, mode_t *mode, struct survey *survey, struct ckptfs_error *err)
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

int survey_refuse(const char *path, mode_t mode, const struct survey *survey,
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
	else if (format_part_kind(path) || has_suffix(path, ".json"))
		why = "if it is part of one, name its folder";
	return error_set(err, ENODATA, "%s: not a checkpoint: %s", path, why);
}
