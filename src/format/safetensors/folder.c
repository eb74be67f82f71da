#include "format/safetensors/folder.h"

#include <ctype.h>
#include <fnmatch.h>

#include "format/faults.h"
#include "format/index.h"
#include "format/safetensors/header.h"

#define SUFFIX ".safetensors"

/* A name such as model-00002-of-00005.safetensors, taken apart. */
struct numbered {
	size_t stem_len;
	unsigned long count;
	const char *rest;
};

static bool parse_numbered(const char *name, struct numbered *out)
{
	const char *of = strcasestr(name, "-of-"), *digits = of;
	char *rest;

	if (!of || !isdigit((unsigned char)of[4]))
		return false;
	while (digits > name && isdigit((unsigned char)digits[-1]))
		digits--;
	out->stem_len = (size_t)(digits - name);
	out->count = strtoul(of + 4, &rest, 10);
	out->rest = rest;
	return digits < of;
}

bool safetensors_is_rank_shard(const char *name)
{
	return !fnmatch("shard-[0-9]*-model-[0-9]*-of-[0-9]*" SUFFIX, name, FNM_CASEFOLD);
}

/* The file that the Hugging Face libraries load if there is no index. */
static const char *main_file(const struct string_list *names)
{
	const char *name = names_find(names, "model" SUFFIX);

	return name ? name : names_find(names, "diffusion_pytorch_model" SUFFIX);
}

/* How many names differ from that at `first` only in their shard numbers; 0 if it has none. */
static size_t series_length(const struct string_list *names, size_t first, struct numbered *head)
{
	struct numbered other;
	size_t found = 0;

	if (!parse_numbered(names->items[first], head))
		return 0;
	for (size_t i = 0; i < names->count; i++)
		found += parse_numbered(names->items[i], &other) && other.count == head->count &&
			 other.stem_len == head->stem_len && !strcasecmp(other.rest, head->rest) &&
			 !strncasecmp(names->items[i], names->items[first], head->stem_len);
	return found;
}

int safetensors_check_numbers(const char *folder, const struct string_list *members,
			      struct ckptfs_error *err)
{
	/* An index has the last word, and a rank writes only the files that it has parts of. */
	if (!has_suffix(members->items[0], SUFFIX) || safetensors_is_rank_shard(members->items[0]))
		return 0;
	for (size_t i = 0; i < members->count; i++) {
		struct numbered head;
		size_t found = series_length(members, i, &head);

		if (found && found < head.count)
			return error_set(
				err, EINPROGRESS,
				"%s: shards are missing: it has %zu of %lu like %s, and no index",
				folder, found, head.count, members->items[i]);
		if (found == members->count)
			break;
	}
	return 0;
}

/* Enters a file's tensor names; -EBADMSG if one is there already. */
static int note_names(const char *folder, const char *name, struct table *seen, struct arena *keys,
		      struct ckptfs_error *err)
{
	CLEANUP(safetensors_free) struct safetensors_header header = { 0 };
	AUTO_FREE char *path = path_join(folder, name);
	struct file file;
	CLEANUP(io_free) struct io io = { 0 };
	int rc = path ? file_find(&file, path, &io, err) : error_no_memory(err);
	struct source source;

	TRY(rc);
	source = source_of_file(&file, &io);
	TRY(safetensors_read(&header, &source, 0, err));
	for (size_t i = 0; i < header.entries.count; i++) {
		struct json_text tensor = header.entries.items[i].name;
		const char *key = arena_copy(keys, tensor.data, tensor.len);

		rc = key ? table_put(seen, key, tensor.len, key) : -ENOMEM;
		if (rc < 0)
			return rc == -EEXIST ? -EBADMSG : error_no_memory(err);
	}
	return 0;
}

/* 1 if all the files can be read and no name recurs. A run's steps clash at the second file. */
static int fit_together(const char *folder, const struct string_list *names,
			struct ckptfs_error *err)
{
	CLEANUP(table_free) struct table seen = { 0 };
	CLEANUP(arena_free) struct arena keys = { 0 };
	struct numbered head;

	if (names->count == 1 || series_length(names, 0, &head) == names->count)
		return 1;
	for (size_t i = 0; i < names->count; i++) {
		int rc;

		if (i == 2)
			path_expect(folder, names, safetensors_header_range);
		rc = note_names(folder, names->items[i], &seen, &keys, err);
		if (rc < 0)
			return is_bad_content(rc) || rc == -ENOENT || rc == -EACCES ? 0 : rc;
	}
	return 1;
}

static bool is_folder(const struct listing *folder, const char *name)
{
	AUTO_FREE char *path = path_join(folder->path, name);

	return path && path_is_folder(path);
}

/* Beside the main file, numbered shards are left over from an earlier save. */
static int add_candidates(const struct listing *folder, bool rank_shards,
			  struct string_list *members, struct ckptfs_error *err)
{
	bool has_main = main_file(&folder->names);
	struct numbered numbered;

	for (size_t i = 0; i < folder->names.count; i++) {
		const char *name = folder->names.items[i];

		if (name[0] != '.' && has_suffix(name, SUFFIX) &&
		    safetensors_is_rank_shard(name) == rank_shards &&
		    !(has_main && parse_numbered(name, &numbered)) && !is_folder(folder, name))
			TRY(names_add(members, name, err));
	}
	return 0;
}

int safetensors_probe_folder(const struct listing *folder, struct string_list *members,
			     struct ckptfs_error *err)
{
	const char *main_name = main_file(&folder->names);
	int found = index_probe(folder, SUFFIX, members, err);

	if (found)
		return found;
	TRY(add_candidates(folder, true, members, err));
	if (members->count)
		return 1;
	TRY(add_candidates(folder, false, members, err));
	found = members->count ? fit_together(folder->path, members, err) : 0;
	if (found || !main_name || !names_find(members, main_name))
		return found;
	string_list_free(members);
	TRY(names_add(members, main_name, err));
	return 1;
}
