#include "write/needed.h"

#include "base/workers.h"
#include "format/faults.h"
#include "format/format.h"
#include "format/pack/delta.h"
#include "store/io.h"
#include "store/relative.h"

#define FAR_ASKERS 32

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

struct search {
	struct listing listing;
	const char *path, *home; /* the file, and the folder that it lies in */
};

/* What is damaged or closed to us is passed over. A failure that may pass must not cost a base. */
static int unless_lasting(int rc, const char *path)
{
	bool lasts = !path_is_url(path) || is_bad_content(rc) || rc == -ENOENT || rc == -EACCES ||
		     rc == -ESTALE;

	return rc == -ENOMEM || !lasts ? rc : 0;
}

static int ask(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct search *search = arg;
	AUTO_FREE char *other = path_join(search->listing.path, search->listing.names.items[index]);
	AUTO_FREE char *base = NULL;

	if (!other)
		return error_no_memory(err);
	if (!is_part(other))
		TRY(unless_lasting(delta_peek_base(other, &base, err), other));
	if (!base)
		return 0;
	if (strcmp(base, search->path) != 0 &&
	    (strcmp(base, search->home) != 0 || !has_file(search->home, search->path)))
		return 0;
	return error_set(
		err, EEXIST,
		"%s: is needed as the base of %s; remove that first, or choose another name",
		search->path, other);
}

/* A server is asked about many at once. */
static int search_folder(const char *folder, const char *path, const char *home,
			 struct ckptfs_error *err)
{
	unsigned width = path_is_url(folder) ? FAR_ASKERS : 1;
	struct search search = { .path = path, .home = home };
	struct workers *workers = workers_new(width);
	int rc;

	if (!workers)
		return error_no_memory(err);
	rc = unless_lasting(listing_read(&search.listing, folder, err), folder);
	if (rc == 0)
		rc = workers_for(workers, search.listing.names.count, width, ask, &search, NULL,
				 err);
	listing_free(&search.listing);
	workers_free(workers);
	return rc;
}

/* Where it is absent, a stat would go on to ask a server whether it is a folder. */
static bool is_file(const char *path)
{
	CLEANUP(io_free) struct io io = { 0 };
	struct stat status;
	struct file file;

	if (path_is_url(path))
		return file_find(&file, path, &io, NULL) == 0;
	return path_stat(path, &status, NULL) == 0 && S_ISREG(status.st_mode);
}

int refuse_if_needed(const char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *real = NULL, *home = NULL, *above = NULL;

	ONE_LOOK;
	/* Replacing a link leaves its target alone, and that is what a delta names. */
	if (is_part(path) || !is_file(path) || path_is_link(path) ||
	    path_real(path, &real, NULL) < 0)
		return 0;
	home = strdup(real);
	above = strdup(real);
	if (!home || !above)
		return error_no_memory(err);
	path_to_parent(home);
	path_to_parent(above);
	TRY(search_folder(home, real, home, err));
	return path_to_parent(above) && has_file(home, real) ?
		       search_folder(above, real, home, err) :
		       0;
}
