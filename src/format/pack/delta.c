#include "format/pack/delta.h"

#include "base/workers.h"
#include "store/relative.h"

const struct catalog *delta_base(const struct catalog *catalog)
{
	return packs_of(catalog) ? packs_of(catalog)->base : NULL;
}

uint64_t delta_own_bytes(const struct catalog *catalog)
{
	uint64_t bytes = 0;

	for (size_t i = 0; i < catalog->files.count; i++)
		if (catalog->files.items[i]->role < FILE_ASSET)
			bytes += catalog->files.items[i]->file.id.size;
	return bytes;
}

double delta_share_changed(const struct catalog *catalog)
{
	const struct packs *packs = packs_of(catalog);

	return (double)packs->changed / (double)MAX(packs->tensor_bytes, 1);
}

static int read_reference(const struct pack_header *header, const struct source *source, char **out,
			  struct ckptfs_error *err)
{
	size_t len = MIN(header->reference_size, PACK_MAX_REFERENCE);
	AUTO_FREE char *reference = calloc(len + 1, 1);

	if (!reference)
		return error_no_memory(err);
	TRY(source_read(source, reference, len, sizeof(*header), err));
	if (strlen(reference) != header->reference_size ||
	    !pack_checksum_is(header->reference_checksum, reference, len, 0))
		return error_set(err, EBADMSG, "%s: the path of its base is damaged", source->name);
	*out = TAKE(reference);
	return 0;
}

int delta_note_base(struct pack *pack, const struct source *source, struct ckptfs_error *err)
{
	struct packs *packs = pack->packs;
	AUTO_FREE char *reference = NULL;

	if (!(pack->header.features & PACK_FEATURE_DELTA))
		return 0;
	TRY(read_reference(&pack->header, source, &reference, err));
	if (!packs->reference) {
		packs->reference = TAKE(reference);
		packs->base_id = pack->header.base_id;
	} else if (strcmp(reference, packs->reference) != 0 ||
		   pack->header.base_id != packs->base_id) {
		return error_set(err, EBADMSG, "%s: it has another base than an earlier part",
				 source->name);
	}
	return 0;
}

static int follow(const char *from, const char *reference, const struct file_guard *guard,
		  char **out, struct ckptfs_error *err)
{
	TRY(path_follow(from, reference, out, err));
	return guard && guard->enter ? guard->enter(guard->arg, *out, err) : 0;
}

/* In a hub cache each file is a link, and its base lies beside the link. */
static int find_base(const char *path, const char *reference, const struct file_guard *guard,
		     char **out, struct ckptfs_error *err)
{
	AUTO_FREE char *real = NULL, *other = NULL;

	TRY(path_real(path, &real, err));
	TRY(follow(real, reference, guard, out, err));
	if (path_is_link(path) && !path_exists(*out) &&
	    follow(path, reference, guard, &other, NULL) == 0 && path_exists(other)) {
		free(*out);
		*out = TAKE(other);
	}
	return 0;
}

static bool has_replicas(const struct catalog *catalog)
{
	for (size_t i = 0; i < catalog->tensors.count; i++)
		if (catalog->tensors.items[i]->replica_count)
			return true;
	return false;
}

const struct pack *delta_stack(const struct catalog *base, uint32_t part,
			       const struct extents *extents, uint64_t *frames)
{
	const struct packs *packs = packs_of(base);
	const struct pack *below;

	*frames = 0;
	/* A part's copy of a chunk need not be the one that counts. */
	if (!packs || part >= packs->all.count || has_replicas(base))
		return NULL;
	below = packs->all.items[part];
	*frames = MIN(extents_agreement(extents, &below->extents) / PACK_FRAME_SIZE,
		      pack_frame_count(&below->header));
	return below;
}

static bool has_changes(const struct pack *pack, uint64_t first, uint64_t end)
{
	while (first < end && pack_frame_at(pack, first)->codec != PACK_CHANGES)
		first++;
	return first < end;
}

static int check_tensors(const struct pack *pack, const struct catalog *base,
			 struct ckptfs_error *err)
{
	for (size_t i = 0; i < pack->sources.count; i++) {
		const struct extent *extent = &pack->sources.items[i];

		if (!extent->base &&
		    has_changes(pack, extent->offset / PACK_FRAME_SIZE,
				div_up(extent->offset + extent->length, PACK_FRAME_SIZE)))
			return error_set(err, EBADMSG,
					 "%s: tensor '%s': %s is not the base that it was written "
					 "on, which had the tensor with this dtype and shape",
					 pack->store.file->path, extent->tensor->stored_name,
					 base->path);
	}
	return 0;
}

/* Notes in `*is_unstacked` if it has a frame of changes that is not stacked. */
static int stand_on(struct pack *pack, const struct catalog *base, bool *is_unstacked,
		    struct ckptfs_error *err)
{
	size_t size = pack->extents.count * sizeof(struct extent);

	if (packs_of(base) && packs_of(base)->id == pack->header.base_id)
		pack->below = delta_stack(base, pack->header.part, &pack->extents, &pack->stacked);
	else
		pack->stacked = 0;
	*is_unstacked |= has_changes(pack, pack->stacked, pack_frame_count(&pack->header));
	free(pack->sources.items);
	pack->sources = (struct extents){ malloc(size + 1), 0, pack->extents.count };
	if (!pack->sources.items)
		return error_no_memory(err);
	if (size)
		memcpy(pack->sources.items, pack->extents.items, size);
	pack->sources.count = pack->extents.count;
	extents_match(&pack->sources, base);
	return check_tensors(pack, base, err);
}

static int check_chain(const struct packs *base, struct ckptfs_error *err)
{
	const struct packs *top = base;

	while (top->above) {
		top = top->above;
		if (top->id == base->id)
			return error_set(err, EBADMSG, "%s: its chain of bases leads back to it",
					 top->catalog->path);
	}
	if (base->reference && (base->depth >= MAX_DELTAS || base->unstacked > MAX_UNSTACKED))
		return error_set(err, EFBIG,
				 "%s: its chain is past the limit of %d deltas, of which %d may "
				 "lay out their tensors anew",
				 top->catalog->path, MAX_DELTAS, MAX_UNSTACKED);
	return 0;
}

static const struct ckptfs_options link_options = { .defers_base = true, .only_tensors = true };

/*
 * The bases that a delta on a server lists, opened side by side. One is used only if the link above
 * it names it. One that has failed is then opened again, to report why.
 */
struct expected {
	checkpoint_opener *open;
	uint64_t horizon;
	struct string_list paths;
	struct catalog *catalogs[MAX_DELTAS];
};

static void expected_free(struct expected *expected)
{
	for (size_t i = 0; i < expected->paths.count; i++)
		catalog_free(expected->catalogs[i]);
	string_list_free(&expected->paths);
}

static int open_expected(void *arg, size_t index, struct ckptfs_error *err)
{
	struct expected *expected = arg;
	int rc;

	SAME_LOOK(expected->horizon);
	rc = expected->open(expected->paths.items[index], &link_options, &(struct file_guard){ 0 },
			    &expected->catalogs[index], err);
	return rc == -ECANCELED ? rc : 0;
}

static int expect_bases(const struct packs *packs, struct expected *expected,
			struct ckptfs_error *err)
{
	const char *from = packs->catalog->path;
	struct workers *workers;
	int rc;

	for (size_t i = 0; i <= packs->further.count; from = expected->paths.items[i++]) {
		AUTO_FREE char *path = NULL;

		if (path_follow(from, i ? packs->further.items[i - 1] : packs->reference, &path,
				NULL) < 0 ||
		    string_list_add(&expected->paths, path))
			break;
	}
	workers = workers_new(MAX_DELTAS);
	rc = workers ? workers_for(workers, expected->paths.count, MAX_DELTAS, open_expected,
				   expected, NULL, err) :
		       error_no_memory(err);
	workers_free(workers);
	return rc;
}

static struct catalog *take_expected(struct expected *expected, const char *path)
{
	for (size_t i = 0; expected && i < expected->paths.count; i++)
		if (!strcmp(expected->paths.items[i], path))
			return TAKE(expected->catalogs[i]);
	return NULL;
}

static int open_named(const struct packs *packs, const struct file_guard *guard,
		      struct expected *expected, struct catalog **out, struct ckptfs_error *err)
{
	const char *own = packs->catalog->path;
	AUTO_FREE char *path = NULL;
	int rc;

	TRY(find_base(own, packs->reference, guard, &path, err));
	*out = take_expected(expected, path);
	rc = *out ? 0 : packs->open(path, &link_options, guard, out, err);
	/* To our caller, these two would speak of the delta itself. */
	if (rc == -ENOENT || rc == -ENODATA)
		return error_set(err, EBADMSG, "%s: its base is missing: %s", own,
				 err ? err->message : "");
	return error_prefix(err, rc, "%s: its base", own);
}

static int open_base(struct packs *packs, const struct file_guard *guard, struct expected *expected,
		     struct ckptfs_error *err)
{
	CLEANUP(catalog_freep) struct catalog *base = NULL;
	bool is_unstacked = false;
	struct packs *under;

	if (packs->base)
		return 0;
	LOCKED(&packs->lock);
	if (packs->base)
		return 0;
	TRY(open_named(packs, guard, expected, &base, err));
	for (size_t i = 0; i < packs->all.count; i++)
		if (packs->all.items[i]->header.features & PACK_FEATURE_DELTA)
			TRY(stand_on(packs->all.items[i], base, &is_unstacked, err));
	under = packs_of(base);
	if (under) {
		under->above = packs;
		under->depth = packs->depth + 1;
		under->unstacked = packs->unstacked + (is_unstacked && under->reference);
		TRY(check_chain(under, err));
	}
	packs->base = TAKE(base);
	return 0;
}

int delta_open_base(struct packs *packs, struct ckptfs_error *err)
{
	return open_base(packs, NULL, NULL, err);
}

static int add_files(struct catalog *catalog, const struct catalog *base, struct ckptfs_error *err)
{
	for (size_t i = 0; i < base->files.count; i++) {
		struct catalog_file *copy =
			arena_copy(&catalog->arena, base->files.items[i], sizeof(*copy));

		if (!copy || !ARRAY_PUSH(&catalog->files))
			return error_no_memory(err);
		copy->role = FILE_BASE;
		catalog->files.items[catalog->files.count - 1] = copy;
		catalog->file_bytes += copy->file.id.size;
	}
	return 0;
}

int delta_open_chain(struct catalog *catalog, checkpoint_opener *open, bool defers,
		     struct ckptfs_error *err)
{
	CLEANUP(expected_free)
	struct expected expected = { .open = open, .horizon = look_horizon() };
	struct packs *packs = packs_of(catalog);

	packs->open = open;
	if (defers)
		return 0;
	if (packs->reference && packs->further.count && path_is_url(catalog->path))
		TRY(expect_bases(packs, &expected, err));
	for (; packs && packs->reference; packs = packs_of(packs->base)) {
		/* A guard must see each file, so it is opened again, from remembered answers. */
		TRY(open_base(packs, &catalog->guard, catalog->guard.check ? NULL : &expected,
			      err));
		packs->base->guard = (struct file_guard){ 0 };
		TRY(add_files(catalog, packs->base, err));
	}
	return 0;
}

static int peek_file(const char *path, char **reference, struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io io = { 0 };
	struct pack_header header = { 0 };
	struct source source;
	struct file file;

	TRY(file_find(&file, path, &io, err));
	source = source_of_file(&file, &io);
	TRY(source_read(&source, &header, MIN(sizeof(header), source.size), 0, err));
	if (memcmp(header.magic, PACK_MAGIC, sizeof(header.magic)) != 0 ||
	    !(header.features & PACK_FEATURE_DELTA))
		return 0;
	return read_reference(&header, &source, reference, err);
}

static int peek_folder(const char *path, char **reference, struct ckptfs_error *err)
{
	uint64_t save_id;
	size_t parts;
	int rc = pack_peek_commit(path, &save_id, &parts, err);

	if (rc == -ENOENT)
		return 0;
	TRY(rc);
	for (uint32_t part = 0; part < parts && !*reference; part++) {
		AUTO_FREE char *file = path_join(path, pack_part_name(save_id, part).text);

		TRY(file ? peek_file(file, reference, err) : error_no_memory(err));
	}
	return 0;
}

int delta_peek_base(const char *path, char **out, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL, *reference = NULL, *base = NULL;
	struct stat status;

	*out = NULL;
	TRY(path_absolute(path, &absolute, err));
	TRY(path_stat(absolute, &status, err));
	if (S_ISDIR(status.st_mode))
		TRY(peek_folder(absolute, &reference, err));
	else if (S_ISREG(status.st_mode))
		TRY(peek_file(absolute, &reference, err));
	if (!reference)
		return 0;
	TRY(find_base(absolute, reference, NULL, &base, err));
	return path_real(base, out, err);
}
