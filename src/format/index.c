#include "format/index.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>

#include "format/faults.h"
#include "format/folder.h"
#include "format/foreign.h"
#include "format/model/names.h"
#include "format/overwrite.h"
#include "parse/json.h"

struct listed {
	const char *name;
	const char *file; /* one of shard_index.files */
	bool claimed;
};

struct shard_index {
	ARRAY(struct listed *) entries;
	struct string_list files;
	struct table entry_names, file_names;
	struct arena arena;
};

static void index_free(struct shard_index *index)
{
	free(index->entries.items);
	string_list_free(&index->files);
	table_free(&index->entry_names);
	table_free(&index->file_names);
	arena_free(&index->arena);
}

static int take_file(struct shard_index *index, struct json_cursor *json, const char **out,
		     struct ckptfs_error *err)
{
	struct json_text file;

	TRY(cursor_string(json, &file, err));
	if (strlen(file.data) != file.len)
		return error_set(err, EBADMSG, "a shard's name holds a NUL");
	for (char *at = file.data; (at = strchr(at, '\\'));)
		*at = '/';
	while (!strncmp(file.data, "./", 2))
		file = (struct json_text){ file.data + 2, file.len - 2 };
	*out = table_get(&index->file_names, file.data, file.len);
	if (*out)
		return 0;
	TRY(names_add(&index->files, file.data, err));
	*out = index->files.items[index->files.count - 1];
	return table_put(&index->file_names, *out, file.len, *out) ? error_no_memory(err) : 0;
}

static int take_weight_map(struct shard_index *index, struct json_cursor *json,
			   struct ckptfs_error *err)
{
	struct json_text name;
	int rc;

	TRY(cursor_enter(json, err));
	while ((rc = cursor_key(json, &name, err)) > 0) {
		struct listed *entry = arena_alloc(&index->arena, sizeof(*entry));
		struct listed **slot = ARRAY_PUSH(&index->entries);

		if (!entry || !slot)
			return error_no_memory(err);
		*slot = entry;
		entry->name = name.data;
		TRY(take_file(index, json, &entry->file, err));
		rc = table_put(&index->entry_names, name.data, name.len, entry);
		if (rc < 0)
			return rc == -EEXIST ?
				       error_set(err, EBADMSG, "duplicate name '%s'", name.data) :
				       error_no_memory(err);
	}
	return rc;
}

static int parse(struct shard_index *index, struct json_cursor *json, struct ckptfs_error *err)
{
	struct json_text key;
	int rc;

	TRY(cursor_enter(json, err));
	while ((rc = cursor_key(json, &key, err)) > 0)
		TRY(text_is(key, "weight_map") ? take_weight_map(index, json, err) :
						 cursor_skip(json, err));
	TRY(rc);
	TRY(cursor_finish(json, err));
	names_sort(&index->files);
	return index->entries.count ? 0 : error_set(err, EBADMSG, "it has no weight_map to follow");
}

static int index_read(struct shard_index *index, const struct file *file, struct io *io,
		      struct ckptfs_error *err)
{
	struct source source = source_of_file(file, io);
	struct json_cursor json;

	TRY(cursor_read(&json, &source, 0, source.size, &index->arena, err));
	if (!strncmp(json.at, "\xff\xfe", 2) || !strncmp(json.at, "\xfe\xff", 2))
		return error_set(err, EBADMSG, "%s: it is in UTF-16; save it as UTF-8", file->path);
	json.at += bom_length(json.at);
	if (cursor_peek(&json) != '{')
		return refuse_content(&source, "an index of shards", err);
	return error_prefix(err, parse(index, &json, err), "%s", file->path);
}

/* 0 unless the name is an index's. The plain one beats a variant's, and a model's any other. */
static int preference(const char *name, const char *suffix)
{
	char plain[32], variant[32];

	if (!has_suffix(name, ".json"))
		return 0;
	snprintf(plain, sizeof(plain), "%s.index.json", suffix);
	snprintf(variant, sizeof(variant), "*%s.*index.*json", suffix);
	if (fnmatch(variant, name, FNM_CASEFOLD | FNM_PERIOD))
		return 0;
	return 1 + 2 * has_suffix(name, plain) + (strcasestr(name, "model.") != NULL);
}

bool is_index_name(const char *name, const char *suffix)
{
	return preference(name, suffix) > 0;
}

/*
 * The unsharded file of the index's own stem wins over a variant's index, and over one whose shards
 * are all gone: saving a model unsharded deletes the old shards but leaves their index. In a folder
 * with a config it wins over any other too, since every loader but diffusers' tries it first.
 */
static bool is_superseded(const struct listing *folder, const char *name, const char *suffix,
			  const struct string_list *shards)
{
	char whole[NAME_MAX + 1];
	int len = (int)(strcasestr(name, suffix) - name + strlen(suffix));

	snprintf(whole, sizeof(whole), "%.*s", len, name);
	if (!names_find(&folder->names, whole))
		return false;
	if (strcasecmp(name + len, ".index.json") != 0)
		return true;
	if (listing_has_config(folder) && !strcasestr(name, "diffusion_"))
		return !names_find(shards, whole);
	for (size_t i = 0; i < shards->count; i++)
		if (strchr(shards->items[i], '/') || names_find(&folder->names, shards->items[i]))
			return false;
	return shards->count;
}

int index_probe(const struct listing *folder, const char *suffix, struct string_list *members,
		struct ckptfs_error *err)
{
	const char *name = NULL;
	int best = 0;

	for (size_t i = 0; i < folder->names.count; i++) {
		int score = preference(folder->names.items[i], suffix);

		name = score > best ? folder->names.items[i] : name;
		best = MAX(best, score);
	}
	return name ? index_probe_named(folder, name, suffix, members, err) : 0;
}

int index_probe_named(const struct listing *folder, const char *name, const char *suffix,
		      struct string_list *members, struct ckptfs_error *err)
{
	CLEANUP(index_free) struct shard_index index = { 0 };
	AUTO_FREE char *path = NULL;
	CLEANUP(io_free) struct io io = { 0 };
	struct file file;
	int rc;

	path = path_join(folder->path, name);
	rc = path ? file_find(&file, path, &io, err) : error_no_memory(err);
	rc = rc ?: index_read(&index, &file, &io, err);
	/* A damaged index still makes a checkpoint, which then fails to open. */
	if (rc < 0 && !is_bad_content(rc) && rc != -ENOENT)
		return rc;
	if (suffix && is_superseded(folder, name, suffix, &index.files))
		return 0;
	TRY(names_add(members, name, err));
	for (size_t i = 0; i < index.files.count; i++) {
		name = names_find(&folder->names, index.files.items[i]);
		if (name)
			TRY(names_add(members, name, err));
	}
	return 1;
}

bool shard_claim(const struct shard *shard, const char *name, size_t len)
{
	struct listed *entry =
		shard->index ? table_get(&shard->index->entry_names, name, len) : NULL;

	if (shard->repeats && catalog_tensor(shard->repeats->catalog, name, len)) {
		shard->repeats->found = true;
		return false;
	}
	if (entry && entry->file == shard->listed_as)
		entry->claimed = true;
	return !entry || entry->file == shard->listed_as;
}

/* `name` is NULL for the catalog's own path. */
static int scan_shard(struct catalog *catalog, const char *name, struct shard shard,
		      shard_reader read, struct ckptfs_error *err)
{
	enum file_role role = shard.index ? FILE_DATA : FILE_METADATA;
	CLEANUP(io_free) struct io io = { 0 };

	TRY(name ? folder_add_file(catalog, name, role, &shard.file, &io, err) :
		   catalog_add_file(catalog, catalog->path, role, &shard.file, &io, err));
	shard.io = &io;
	return read(catalog, &shard, err);
}

static int scan_index(struct catalog *catalog, const struct string_list *members, shard_reader read,
		      struct ckptfs_error *err)
{
	CLEANUP(index_free) struct shard_index index = { 0 };
	struct catalog_file *file;
	CLEANUP(io_free) struct io io = { 0 };

	TRY(folder_add_file(catalog, members->items[0], FILE_METADATA, &file, &io, err));
	TRY(index_read(&index, &file->file, &io, err));
	for (size_t i = 0; i < index.files.count; i++)
		TRY(folder_check_name(catalog, index.files.items[i], err));
	path_expect(catalog->path, &index.files, catalog->reader->after_head);
	for (size_t i = 0; i < index.files.count; i++) {
		struct shard shard = { .index = &index, .listed_as = index.files.items[i] };
		const char *name = names_find(members, shard.listed_as);

		TRY(scan_shard(catalog, name ? name : shard.listed_as, shard, read, err));
	}
	for (size_t i = 0; i < index.entries.count; i++) {
		const struct listed *entry = index.entries.items[i];
		struct ckptfs_error fault;

		if (entry->claimed)
			continue;
		error_format(&fault, ENOTSUP, "its shard %s does not hold it", entry->file);
		TRY(unsupported_add(catalog, file->file.path, entry->name, strlen(entry->name),
				    &fault, err));
	}
	return shards_check_overwrite(catalog, err);
}

int shards_scan(struct catalog *catalog, const struct string_list *members, shard_reader read,
		struct ckptfs_error *err)
{
	if (!members)
		return scan_shard(catalog, NULL, (struct shard){ 0 }, read, err);
	if (has_suffix(members->items[0], ".json"))
		return scan_index(catalog, members, read, err);
	path_expect(catalog->path, members, catalog->reader->after_head);
	for (size_t i = 0; i < members->count; i++)
		TRY(scan_shard(catalog, members->items[i], (struct shard){ 0 }, read, err));
	return 0;
}
