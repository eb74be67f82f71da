#include "fs/snapshot.h"

#include <stdio.h>
#include <xxhash.h>

#include "format/folder.h"
#include "format/model/assets.h"
#include "fs/tree.h"
#include "recipe/recipe.h"

#define BYTES_PER_CHUNK 256 /* with its layout and its line of the manifest */

struct guard {
	const struct path_rules *rules;
	const char *checkpoint;
	struct audience audience;
};

/* Narrows the guard's audience to that of the file at `path`, which must be `file` if given. */
static int admit(struct guard *guard, const char *path, const struct file *file,
		 struct ckptfs_error *err)
{
	struct resolved found;

	TRY(path_resolve(guard->rules, path, guard->checkpoint, &found, err));
	if (file && !path_is_url(path) && !file_is_same(file, &found.status))
		return error_set(err, ESTALE, "%s: was replaced while it was opened", path);
	guard->audience = audience_meet(found.audience, guard->audience);
	return 0;
}

/* Called before a file is opened, and again with it afterwards. */
static int admit_file(void *arg, const char *path, const struct file *file,
		      struct ckptfs_error *err)
{
	struct guard *guard = arg;
	struct resolved found;

	if (file)
		return guard->rules->shared ? admit(guard, path, file, err) : 0;
	if (path_is_url(path))
		return 0;
	return path_resolve(guard->rules, path, NULL, &found, err) == -EDEADLK ? -ELOOP : 0;
}

/* Even where nobody else gets in, a copy takes its mode from this. One URL then stands for all. */
static int find_audience(const struct catalog *catalog, const struct path_rules *rules,
			 struct audience *out, struct ckptfs_error *err)
{
	struct guard guard = { rules, catalog->path, AUDIENCE_ALL };

	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct catalog_file *entry = catalog->files.items[i];

		if (entry->role != FILE_ASSET &&
		    (rules->shared || !i || !path_is_url(entry->file.path)))
			TRY(admit(&guard, entry->file.path, &entry->file, err));
	}
	*out = guard.audience;
	return 0;
}

/* An asset that fewer may read than the tensors is left out, rather than closing them too. */
static bool is_private_asset(const struct snapshot *snapshot, const struct path_rules *rules,
			     const struct catalog_file *entry)
{
	struct guard guard = { rules, snapshot->catalog->path, AUDIENCE_ALL };
	struct audience both;

	if (!rules->shared || entry->role != FILE_ASSET)
		return false;
	if (admit(&guard, entry->file.path, &entry->file, NULL) < 0)
		return true;
	both = audience_meet(snapshot->audience, guard.audience);
	return memcmp(&both, &snapshot->audience, sizeof(both)) != 0;
}

static void drop_asset(struct catalog *catalog, const struct file *file)
{
	size_t kept = 0;

	for (size_t i = 0; i < catalog->assets.count; i++) {
		struct asset *asset = catalog->assets.items[i];

		if (asset->file == file)
			table_remove(&catalog->asset_names, asset->name, strlen(asset->name));
		else
			catalog->assets.items[kept++] = asset;
	}
	catalog->assets.count = kept;
}

static uint64_t hash_of(const struct file_id *id)
{
	return XXH3_64bits(id, sizeof(*id));
}

/* An error may quote the files, so all of them count towards who may read it. */
static int admit_members(struct guard *guard, struct ckptfs_error *err)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	char path[PATH_MAX];
	int rc = tree_survey(guard->rules, guard->checkpoint, &survey, err);

	if (rc < 0 && guard->rules->shared)
		guard->audience = AUDIENCE_ROOT;
	TRY(rc);
	for (size_t i = 0; i < survey.members.count && guard->rules->shared; i++) {
		TRY(path_under(path, guard->checkpoint, survey.members.items[i], err));
		rc = admit(guard, path, NULL, err);
		if (rc != -ENOENT) /* the reader explains that one better */
			TRY(rc);
	}
	return 0;
}

/* Unless the options name a recipe for the whole mount, safetensors/ alone follows one. */
static int find_weights(struct snapshot *snapshot, const struct ckptfs_options *options,
			struct ckptfs_error *err)
{
	const char *used;
	int rc;

	TRY(recipe_apply(snapshot->catalog, options, err));
	rc = recipe_make(snapshot->catalog, options->recipe ? "none" : "auto", options,
			 &snapshot->weights, &used, &snapshot->model_error);
	snapshot->model_tried = rc < 0;
	return rc == -ENOMEM ? error_no_memory(err) : 0;
}

/* Whether a base exists, and what is wrong with it, is for those alone who could look there. */
static int admit_base(void *arg, const char *path, struct ckptfs_error *err)
{
	struct guard *guard = arg, base = { guard->rules, path, AUDIENCE_ALL };
	char nearest[PATH_MAX];
	int rc;

	if (admit_file(guard, path, NULL, err) < 0)
		return -ELOOP;
	if (!guard->rules->shared)
		return 0;
	snprintf(nearest, sizeof(nearest), "%s", path);
	while ((rc = admit(guard, nearest, NULL, err)) == -ENOENT && path_to_parent(nearest))
		continue;
	if (rc < 0)
		guard->audience = AUDIENCE_ROOT;
	TRY(rc);
	rc = strcmp(nearest, path) ? 0 : admit_members(&base, err);
	guard->audience = audience_meet(base.audience, guard->audience);
	return rc;
}

static int read_catalog(struct snapshot *snapshot, struct guard *guard,
			const struct ckptfs_options *options, struct ckptfs_error *err)
{
	struct file_guard hook = { admit_file, admit_base, guard };
	struct catalog *catalog;

	TRY(admit_members(guard, err));
	TRY(format_open(guard->checkpoint, options, &hook, &snapshot->catalog, err));
	catalog = snapshot->catalog;
	catalog->guard = (struct file_guard){ 0 };
	TRY(find_audience(catalog, guard->rules, &snapshot->audience, err));
	for (size_t i = 0; i < catalog->files.count; i++) {
		const struct file *file = &catalog->files.items[i]->file;

		snapshot->mtime_ns = MAX(snapshot->mtime_ns, file->id.mtime_ns);
		if (is_private_asset(snapshot, guard->rules, catalog->files.items[i])) {
			drop_asset(catalog, file);
			snapshot->private_assets += hash_of(&file->id);
		}
	}
	return find_weights(snapshot, options, err);
}

static void set_stamp(struct snapshot *snapshot, uint64_t content)
{
	snapshot->stamp = XXH3_64bits_withSeed(&snapshot->audience, sizeof(snapshot->audience),
					       content + snapshot->private_assets);
}

void snapshot_refuse(struct snapshot *snapshot, const struct ckptfs_error *why)
{
	catalog_free(TAKE(snapshot->catalog));
	snapshot->error = *why;
	set_stamp(snapshot, XXH3_64bits(why->message, strlen(why->message)));
}

int snapshot_open(const char *path, const struct ckptfs_options *options,
		  const struct path_rules *rules, struct snapshot **out, struct ckptfs_error *err)
{
	struct snapshot *snapshot = calloc(1, sizeof(*snapshot));
	struct guard guard = { rules, path, AUDIENCE_ALL };
	struct ckptfs_error why;

	if (!snapshot)
		return error_no_memory(err);
	pthread_mutex_init(&snapshot->lock, NULL);
	snapshot->refs = 1;
	if (read_catalog(snapshot, &guard, options, &why) == 0) {
		set_stamp(snapshot,
			  snapshot->catalog->generation + snapshot->catalog->asset_notes.count);
	} else {
		snapshot->audience = guard.audience;
		snapshot->mtime_ns = time(NULL) * (int64_t)NS_PER_S;
		snapshot_refuse(snapshot, &why);
	}
	*out = snapshot;
	return 0;
}

struct snapshot *snapshot_ref(struct snapshot *snapshot)
{
	if (snapshot)
		snapshot->refs++;
	return snapshot;
}

void snapshot_unref(struct snapshot *snapshot)
{
	if (!snapshot || --snapshot->refs)
		return;
	view_freep(&snapshot->summary);
	view_freep(&snapshot->manifest);
	view_freep(&snapshot->data);
	view_folder_free(&snapshot->model);
	tensor_list_free(&snapshot->weights);
	catalog_free(snapshot->catalog);
	pthread_mutex_destroy(&snapshot->lock);
	free(snapshot);
}

/* A folder on a symlink's way can be closed without any change to the file. */
static int check_audience(const struct snapshot *snapshot, const struct path_rules *rules,
			  struct ckptfs_error *err)
{
	const struct catalog *catalog = snapshot->catalog;
	struct audience audience;
	uint64_t private_assets = 0;

	for (size_t i = 0; i < catalog->files.count; i++)
		if (is_private_asset(snapshot, rules, catalog->files.items[i]))
			private_assets += hash_of(&catalog->files.items[i]->file.id);
	if (find_audience(catalog, rules, &audience, NULL) < 0 ||
	    memcmp(&audience, &snapshot->audience, sizeof(audience)) != 0 ||
	    private_assets != snapshot->private_assets)
		return error_set(err, ESTALE, "%s: its permissions have changed", catalog->path);
	return 0;
}

int snapshot_check(const struct snapshot *snapshot, const struct path_rules *rules,
		   struct ckptfs_error *err)
{
	TRY(catalog_check(snapshot->catalog, err));
	return rules->shared ? check_audience(snapshot, rules, err) : 0;
}

bool snapshot_has_assets(const struct snapshot *snapshot, const struct path_rules *rules,
			 const char *assets, bool is_folder)
{
	const struct catalog *catalog = snapshot->catalog;
	struct guard guard = { rules, catalog->path, AUDIENCE_ALL };
	CLEANUP(catalog_freep) struct catalog *now = NULL;
	CLEANUP(listing_free) struct listing own = { 0 };
	size_t known = 0;

	if (!assets && format_of(catalog)->holds_assets)
		return true;
	if (catalog_new(catalog->path, &(struct file_guard){ admit_file, NULL, &guard }, &now,
			NULL) < 0 ||
	    (is_folder && listing_read(&own, catalog->path, NULL) < 0) ||
	    (assets ? assets_add_from(now, catalog, assets, NULL) :
		      assets_add_nearby(now, catalog, is_folder ? &own : NULL, NULL)) < 0 ||
	    now->asset_folders.count != catalog->asset_folders.count ||
	    now->asset_notes.count != catalog->asset_notes.count)
		return false;
	for (size_t i = 0; i < now->files.count; i++) {
		const char *path = now->files.items[i]->file.path;

		if (!table_get(&catalog->file_paths, path, strlen(path)))
			return false;
	}
	for (size_t i = 0; i < catalog->files.count; i++)
		known += catalog->files.items[i]->role == FILE_ASSET;
	return known == now->files.count;
}

uint64_t snapshot_weight(const struct snapshot *snapshot)
{
	const struct catalog *catalog = snapshot->catalog;
	uint64_t bytes = catalog->arena.total;

	for (size_t i = 0; i < catalog->owned.count; i++)
		bytes += catalog->owned.items[i]->chunks.count * BYTES_PER_CHUNK;
	return bytes;
}
