#include "write/needed.h"

#include "format/folder.h"
#include "format/pack/delta.h"
#include "store/relative.h"

/* A part is neither a checkpoint nor ever written twice. */
static bool is_part(const char *path)
{
	return pack_parse_part_name(basename(path), &(uint64_t){ 0 }, &(uint32_t){ 0 });
}

static bool has_file(const char *checkpoint, const char *path)
{
	const struct ckptfs_options options = { .defers_base = true, .only_tensors = true };
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;

	return format_open(checkpoint, &options, NULL, &catalog, NULL) == 0 &&
	       table_get(&catalog->file_paths, path, strlen(path));
}

/* `path` lies in `home`. What cannot be read is no delta that anything could be lost from. */
static int search(const char *folder, const char *path, const char *home, struct ckptfs_error *err)
{
	CLEANUP(listing_free) struct listing listing = { 0 };

	listing_read(&listing, folder, NULL);
	for (size_t i = 0; i < listing.names.count; i++) {
		AUTO_FREE char *other = path_join(folder, listing.names.items[i]), *base = NULL;

		if (!other)
			return error_no_memory(err);
		if (is_part(other) || delta_peek_base(other, &base, NULL) < 0 || !base)
			continue;
		if (!strcmp(base, path) || (!strcmp(base, home) && has_file(home, path)))
			return error_set(err, EEXIST,
					 "%s: is needed as the base of %s; remove that first, or "
					 "choose another name",
					 path, other);
	}
	return 0;
}

int refuse_if_needed(const char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *real = NULL, *home = NULL, *above = NULL;
	struct stat status;

	ONE_LOOK;
	/* Replacing a link leaves its target alone, and that is what a delta names. */
	if (is_part(path) || path_stat(path, &status, NULL) < 0 || !S_ISREG(status.st_mode) ||
	    path_is_link(path) || path_real(path, &real, NULL) < 0)
		return 0;
	home = strdup(real);
	above = strdup(real);
	if (!home || !above)
		return error_no_memory(err);
	path_to_parent(home);
	path_to_parent(above);
	TRY(search(home, real, home, err));
	return path_to_parent(above) && has_file(home, real) ? search(above, real, home, err) : 0;
}
