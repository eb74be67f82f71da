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

/* What is damaged or closed to us is passed over. A failure that may pass must not cost a base. */
static int unless_lasting(int rc, const char *path)
{
	bool lasts = !path_is_url(path) || is_bad_content(rc) || rc == -ENOENT || rc == -EACCES ||
		     rc == -ESTALE || rc == -ENODATA || rc == -EINPROGRESS;

	return rc == -ENOMEM || !lasts ? rc : 0;
}

/* 1 or 0. */
static int has_file(const char *checkpoint, const char *path, struct ckptfs_error *err)
{
	const struct ckptfs_options options = { .defers_base = true, .only_tensors = true };
	CLEANUP(catalog_freep) struct catalog *catalog = NULL;
	int rc = format_open(checkpoint, &options, NULL, &catalog, err);

	return rc < 0 ? unless_lasting(rc, checkpoint) :
			table_get(&catalog->file_paths, path, strlen(path)) != NULL;
}

struct search {
	struct listing listing;
	const char *path, *home; /* the file, and the folder that it lies in */
};

static int ask(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct search *search = arg;
	AUTO_FREE char *other = path_join(search->listing.path, search->listing.names.items[index]);
	AUTO_FREE char *base = NULL;
	int needs;

	if (!other)
		return error_no_memory(err);
	if (!is_part(other))
		TRY(unless_lasting(delta_peek_base(other, &base, err), other));
	if (!base)
		return 0;
	needs = strcmp(base, search->home) != 0 ? !strcmp(base, search->path) :
						  has_file(search->home, search->path, err);
	if (needs <= 0)
		return needs;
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

/* 1 or 0. Where it is absent, a stat would go on to ask a server whether it is a folder. */
static int is_file(const char *path, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io io = { 0 };
	struct stat status;
	struct file file;
	int rc;

	if (!path_is_url(path))
		return path_stat(path, &status, NULL) == 0 && S_ISREG(status.st_mode);
	rc = file_find(&file, path, &io, err);
	return rc < 0 ? unless_lasting(rc, path) : 1;
}

int refuse_if_needed(const char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *real = NULL, *home = NULL, *above = NULL;
	int rc;

	ONE_LOOK;
	/* Replacing a link leaves its target alone, and that is what a delta names. */
	rc = is_part(path) || path_is_link(path) ? 0 : is_file(path, err);
	if (rc <= 0 || path_real(path, &real, NULL) < 0)
		return MIN(rc, 0);
	home = strdup(real);
	above = strdup(real);
	if (!home || !above)
		return error_no_memory(err);
	path_to_parent(home);
	path_to_parent(above);
	TRY(search_folder(home, real, home, err));
	rc = path_to_parent(above) ? has_file(home, real, err) : 0;
	return rc > 0 ? search_folder(above, real, home, err) : rc;
}
