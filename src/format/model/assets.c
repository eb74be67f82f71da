#include "format/model/assets.h"

#include <limits.h>

#include "format/model/config.h"
#include "format/model/names.h"
#include "format/model/references.h"
#include "parse/json.h"

/* Every step of a run looks into the run's folder, so a crowded one is asked name by name. */
#define MAX_LISTED 256

/* A search of one model folder. Names are relative to it. */
struct search {
	struct catalog *into;
	const struct catalog *weights;
	const char *root;
	const struct listing *own; /* of the root, if it is known already */
	bool is_shared;		   /* the root holds other checkpoints too */
	struct ckptfs_error *err;

	struct table by_name; /* of `folders` */
	ARRAY(struct listing *) folders;
	struct arena arena;
	struct audience readers; /* of the weights */
	bool knows_readers;
};

static void search_free(struct search *search)
{
	for (size_t i = 0; i < search->folders.count; i++)
		listing_free(search->folders.items[i]);
	free(search->folders.items);
	table_free(&search->by_name);
	arena_free(&search->arena);
}

/* ---- Looking for a name ---- */

/* Tells the user of export or pack, who would otherwise miss a file. */
static int note(const struct search *search, const char *what, const char *why)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	buf_printf(&text, "%s %s", what, why);
	TRY(buf_check(&text, search->err));
	return names_add(&search->into->asset_notes, text.data, search->err);
}

/* What is absent, forbidden or of the wrong kind is no asset. Other failures count. */
static int unless_unavailable(const struct search *search, int rc, bool was_listed,
			      const struct ckptfs_error *fault)
{
	if (rc != -ENOENT && rc != -ENOTDIR && rc != -EACCES && rc != -EPERM && rc != -ELOOP &&
	    rc != -EBADMSG && rc != -ENXIO)
		return error_set(search->err, -rc, "%s", fault->message);
	return was_listed ? note(search, "left", fault->message) : 0;
}

static int check_count(const struct search *search)
{
	if (search->into->assets.count + search->folders.count < MAX_ASSETS)
		return 0;
	return error_set(search->err, EFBIG, "%s: its configs name more than %d files and folders",
			 search->root, MAX_ASSETS);
}

static int list_folder(struct search *search, const char *name, bool was_listed,
		       struct listing *out)
{
	AUTO_FREE char *path = *name ? path_join(search->root, name) : strdup(search->root);
	const struct file_guard *guard = &search->into->guard;
	struct ckptfs_error fault;
	int rc = 0;

	out->path = path ? arena_copy(&search->arena, path, strlen(path)) : NULL;
	if (!out->path)
		return error_no_memory(search->err);
	out->limit = !*name && search->is_shared ? MAX_LISTED : 0;
	/* With no file, this asks leave to open it: it may lead into the daemon's mount. */
	if (guard->check)
		rc = guard->check(guard->arg, path, NULL, &fault);
	rc = rc ?: listing_read(out, out->path, &fault);
	return rc ? unless_unavailable(search, rc, was_listed, &fault) :
		    names_add(&search->into->asset_folders, path, search->err);
}

/* Without a listing. A link is not followed yet, as it may lead into the daemon's mount. */
static int ask_for(const struct search *search, const char *folder, const char *name)
{
	AUTO_FREE char *path = path_join(folder, name);

	return path ? path_is_link(path) || path_exists(path) : error_no_memory(search->err);
}

/* 1 if the folder has the name that the first `len` bytes make, 0 if not. */
static int presence_of(struct search *search, const char *name, size_t len);

/* The listing of the folder that the first `len` bytes name. An absent one is empty. */
// NOLINTNEXTLINE(misc-no-recursion): one level for each component
static int folder_at(struct search *search, const char *name, size_t len,
		     const struct listing **out)
{
	static const struct listing none;
	struct listing *folder, **slot;
	int presence;

	*out = !len && search->own ? search->own : table_get(&search->by_name, name, len);
	if (*out)
		return 0;
	*out = &none;
	presence = len ? presence_of(search, name, len) : 1;
	if (presence <= 0)
		return presence;
	TRY(check_count(search));
	folder = arena_alloc(&search->arena, sizeof(*folder));
	name = arena_copy(&search->arena, name, len);
	if (!folder || !name || table_put(&search->by_name, name, len, folder) ||
	    !(slot = ARRAY_PUSH(&search->folders)))
		return error_no_memory(search->err);
	*out = *slot = folder;
	return list_folder(search, name, len > 0, folder);
}

// NOLINTNEXTLINE(misc-no-recursion)
static int presence_of(struct search *search, const char *name, size_t len)
{
	const char *slash = memrchr(name, '/', len), *last = slash ? slash + 1 : name;
	const struct listing *folder;
	char leaf[NAME_MAX + 1];

	TRY(folder_at(search, name, slash ? (size_t)(slash - name) : 0, &folder));
	*(char *)mempcpy(leaf, last, MIN((size_t)(name + len - last), NAME_MAX)) = '\0';
	return folder->is_partial ? ask_for(search, folder->path, leaf) : listing_has(folder, leaf);
}

static bool is_private(struct search *search, const struct file *file, const char *name)
{
	struct audience own = audience_in_model(file, name);

	if (audience_covers(own, AUDIENCE_ALL))
		return false;
	if (!search->knows_readers)
		search->readers = weights_audience(search->weights);
	search->knows_readers = true;
	return !audience_covers(own, search->readers);
}

static int take_file(struct search *search, const char *name)
{
	struct catalog *catalog = search->into;
	const struct catalog_file *known;
	AUTO_FREE char *path = NULL;
	struct catalog_file *file;
	struct ckptfs_error fault;
	struct bytes bytes;
	int presence, rc;

	presence = catalog_asset(catalog, name) ? 0 : presence_of(search, name, strlen(name));
	if (presence <= 0)
		return presence;
	TRY(check_count(search));
	path = path_join(search->root, name);
	if (!path)
		return error_no_memory(search->err);
	known = table_get(&search->weights->file_paths, path, strlen(path));
	if ((known && known->role != FILE_ASSET) ||
	    table_get(&catalog->file_paths, path, strlen(path)))
		return 0;
	rc = catalog_add_file(catalog, path, FILE_ASSET, &file, NULL, &fault);
	if (rc < 0)
		return unless_unavailable(search, rc, true, &fault);
	/* It stays among the files, so that a mount notices when its mode changes. */
	if (is_private(search, &file->file, name)) {
		error_format(&fault, EACCES, "%s: fewer users may read it than the weights", path);
		return note(search, "left", fault.message);
	}
	TRY(catalog_store_bytes(catalog, &file->store, 0, file->store.size, &bytes, search->err));
	TRY(catalog_add_asset(catalog, name, &bytes, search->err));
	catalog_asset(catalog, name)->file = &file->file;
	return 0;
}

/* ---- What a folder's loaders read ---- */

/* Appends a path, less its "." and "..". False if it leaves the model's folder or is too long. */
static bool append_path(char name[static MAX_ASSET_NAME + 1], const char *path)
{
	size_t len = strlen(name);

	if (*path == '/')
		return false;
	for (size_t step; *path; path += step + (path[step] == '/')) {
		step = strcspn(path, "/");
		if (step == 2 && !strncmp(path, "..", 2)) {
			if (!len)
				return false;
			len = strrchr(name, '/') ? (size_t)(strrchr(name, '/') - name) : 0;
			name[len] = '\0';
		} else if (step > 1 || (step && *path != '.')) {
			if (step > NAME_MAX || len + 1 + step > MAX_ASSET_NAME)
				return false;
			if (len)
				name[len++] = '/';
			*(char *)mempcpy(name + len, path, step) = '\0';
			len += step;
		}
	}
	return true;
}

static int take_in(struct search *search, const char *folder, const char *path)
{
	char name[MAX_ASSET_NAME + 1] = "";

	return append_path(name, folder) && append_path(name, path) && *name ?
		       take_file(search, name) :
		       0;
}

static int take_all(struct search *search, const char *folder, const char *const *names)
{
	for (; *names; names++)
		TRY(take_in(search, folder, *names));
	return 0;
}

/* Takes each file of a subfolder whose name is the user's to choose. */
static int take_matching(struct search *search, const char *folder, const struct name_set *set)
{
	char name[MAX_ASSET_NAME + 1] = "";
	const struct listing *listing;

	if (!append_path(name, folder) || !append_path(name, set->folder))
		return 0;
	TRY(folder_at(search, name, strlen(name), &listing));
	for (size_t i = 0; i < listing->names.count; i++)
		if (listing->names.items[i][0] != '.' &&
		    glob_matches(set->glob, listing->names.items[i]))
			TRY(take_in(search, name, listing->names.items[i]));
	return 0;
}

static int take_model_files(struct search *search, const char *folder)
{
	TRY(take_all(search, folder, model_files));
	for (const struct name_set *set = model_file_sets; set->folder; set++)
		TRY(take_matching(search, folder, set));
	return 0;
}

/* The first of the weight files that is there. An index brings its shards as references. */
static int take_weights(struct search *search, const char *folder, const char *const *names)
{
	size_t before = search->into->files.count;

	for (; *names && search->into->files.count == before; names++)
		TRY(take_in(search, folder, *names));
	return 0;
}

struct referrer {
	struct search *search;
	const char *folder;
};

static int take_reference(void *arg, enum reference kind, const char *path)
{
	const struct referrer *from = arg;
	char name[MAX_ASSET_NAME + 1] = "";

	if (kind == REFERENCE_TOP_FILE)
		return take_in(from->search, "", path);
	if (kind == REFERENCE_FILE)
		return take_in(from->search, from->folder, path);
	if (!append_path(name, from->folder) || !append_path(name, path))
		return note(from->search, "left a module that lies outside the folder:", path);
	if (!*name)
		return 0;
	TRY(take_model_files(from->search, name));
	return take_weights(from->search, name, module_weights);
}

static int follow(struct search *search, const struct asset *asset)
{
	const char *slash = strrchr(asset->name, '/');
	AUTO_FREE char *folder = NULL;
	CLEANUP(buf_free) struct buf text = { 0 };
	struct ckptfs_error fault;
	int rc;

	if (!may_have_references(slash ? slash + 1 : asset->name) ||
	    asset->bytes.size > MAX_JSON_SIZE)
		return 0;
	folder = strndup(asset->name, slash ? (size_t)(slash - asset->name) : 0);
	if (!folder)
		return error_no_memory(search->err);
	TRY(asset_read(asset, &text, search->err));
	rc = references_find(asset->name, &text, take_reference,
			     &(struct referrer){ search, folder }, &fault);
	if (rc != REFERENCES_DAMAGED)
		return rc;
	error_format_prefix(&fault, "%s", asset->file->path);
	return note(search, "may lack files that are named in", fault.message);
}

static int run(struct search *search)
{
	const struct catalog *catalog = search->into;
	size_t first = catalog->assets.count, files = catalog->files.count;
	const struct listing *root;

	/* Asking for every name is worth it only in a folder that shows some sign of a model. */
	TRY(folder_at(search, "", 0, &root));
	TRY(take_all(search, "", model_signs));
	if (root->is_partial && catalog->files.count == files)
		return 0;
	TRY(take_model_files(search, ""));
	for (const char *const *folder = tokenizer_folders; *folder; folder++)
		TRY(take_model_files(search, *folder));
	/* transformers puts an adapter on the base model that shares its folder. */
	if (search->own && listing_has(search->own, ADAPTER_CONFIG_NAME) &&
	    listing_has(search->own, CONFIG_NAME) &&
	    strncmp(file_name(&search->weights->files.items[0]->file), "adapter_", 8) != 0)
		TRY(take_weights(search, "", adapter_weights));
	for (size_t i = first; i < catalog->assets.count; i++)
		TRY(follow(search, catalog->assets.items[i]));
	return 0;
}

/* ---- Where to search ---- */

int assets_add_from(struct catalog *into, const struct catalog *weights, const char *folder,
		    struct ckptfs_error *err)
{
	CLEANUP(listing_free) struct listing listing = { 0 };
	CLEANUP(search_free) struct search search = { into, weights, .err = err };
	AUTO_FREE char *absolute = NULL;

	TRY(path_absolute(folder, &absolute, err));
	search.root = folder = absolute;
	if (into->guard.check)
		TRY(into->guard.check(into->guard.arg, folder, NULL, err));
	TRY(listing_read(&listing, folder, err));
	TRY(names_add(&into->asset_folders, folder, err));
	return table_put(&search.by_name, "", 0, &listing) ? error_no_memory(err) : run(&search);
}

/* A config counts even if it is too private to be taken. */
static bool found_config(const struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->files.count; i++)
		if (catalog->files.items[i]->role == FILE_ASSET &&
		    is_config_name(file_name(&catalog->files.items[i]->file)))
			return true;
	return false;
}

int assets_add_nearby(struct catalog *into, const struct catalog *weights,
		      const struct listing *own, struct ckptfs_error *err)
{
	AUTO_FREE char *folder = strdup(weights->path), *under = NULL;
	CLEANUP(search_free) struct search home = { into, weights, folder, own, !own, .err = err };
	CLEANUP(search_free) struct search nested = { into, weights, .err = err };
	CLEANUP(search_free)
	struct search parent = { into, weights, .is_shared = true, .err = err };
	int has_nested;

	if (folder && !own)
		path_to_parent(folder);
	nested.root = under = folder ? path_join(folder, "huggingface") : NULL;
	if (!under)
		return error_no_memory(err);
	if (own)
		TRY(names_add(&into->asset_folders, folder, err));
	TRY(run(&home));
	TRY(has_nested = presence_of(&home, "huggingface", strlen("huggingface")));
	if (has_nested)
		TRY(run(&nested));
	if (!own || listing_has_config(own) || found_config(into))
		return 0;
	parent.root = folder;
	if (!path_to_parent(folder))
		return 0;
	/* A server lists as fast as it answers for one name, but a local folder is far slower. */
	for (const char *const *sign = model_signs; *sign; sign++) {
		int found = path_is_url(folder) ? presence_of(&parent, *sign, strlen(*sign)) :
						  ask_for(&parent, folder, *sign);

		if (found)
			return found < 0 ? found : run(&parent);
	}
	return parent.folders.count ? 0 : names_add(&into->asset_folders, folder, err);
}
