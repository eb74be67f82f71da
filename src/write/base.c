#include "write/base.h"

#include "codec/differ.h"
#include "engine/chain.h"
#include "engine/transfer.h"
#include "format/format.h"
#include "store/relative.h"

/* Changes within this share of their frame are taken without trying the usual codecs. */
#define SURELY_SMALLER 32

void base_free(struct base *base)
{
	if (!base)
		return;
	catalog_free(base->catalog);
	free(base->path);
	free(base->own_path);
	free(base->reference);
	free(base->extents.items);
	free(base->is_new);
	free(base);
}

DEFINE_CLEANUP(struct base, base_free)

/* The last pack of a chain, which knows of all those above it. NULL if it is no pack. */
static const struct packs *deepest(const struct catalog *catalog)
{
	while (delta_base(catalog) && packs_of(delta_base(catalog)))
		catalog = delta_base(catalog);
	return packs_of(catalog);
}

static int check_chain(const struct catalog *catalog, const char *own, struct ckptfs_error *err)
{
	unsigned deltas = 0;

	for (const struct catalog *link = catalog; link; link = delta_base(link), deltas++) {
		for (size_t i = 0; i <= link->files.count; i++) {
			const char *path = i ? link->files.items[i - 1]->file.path : link->path;
			AUTO_FREE char *real = NULL;

			if (i && link->files.items[i - 1]->role == FILE_BASE)
				continue;
			TRY(path_real(path, &real, err));
			if (!strcmp(real, own))
				return error_set(err, EINVAL,
						 "%s: the delta would stand on what it replaces; "
						 "choose another name",
						 own);
		}
	}
	if (deltas > MAX_DELTAS)
		return error_set(
			err, EFBIG,
			"%s: a chain has at most %d deltas; write this step without a base", own,
			MAX_DELTAS);
	return 0;
}

/* The real path of the checkpoint. That of a file which replaces a link is the link's. */
static int find_own_path(const struct ckptfs_writer *writer, char **out, struct ckptfs_error *err)
{
	AUTO_FREE char *folder = NULL, *name = NULL, *real = NULL;

	TRY(path_absolute(writer->file.path, &folder, err));
	name = strdup(basename(folder));
	if (!name)
		return error_no_memory(err);
	path_to_parent(folder);
	TRY(path_real(folder, &real, err));
	*out = writer->header.features & PACK_FEATURE_PART ? TAKE(real) : path_join(real, name);
	return *out ? 0 : error_no_memory(err);
}

int ckptfs_writer_set_base(struct ckptfs_writer *writer, const char *path, struct ckptfs_error *err)
{
	CLEANUP(base_freep) struct base *base = calloc(1, sizeof(*base));
	const char *name = writer->file.path;

	if (!base)
		return error_no_memory(err);
	if (writer->finished || writer->base || writer->contents->tensors.count)
		return error_set(err, EINVAL, "%s: a base is set once, before any tensor", name);
	if (writer->out.is_pipe)
		return error_set(err, EINVAL, "%s: a pipe has no place from which to find a base",
				 name);
	TRY(find_own_path(writer, &base->own_path, err));
	TRY(error_prefix(err, path_real(path, &base->path, err), "%s: its base", name));
	if (path_refer(base->own_path, base->path, &base->reference, NULL) < 0 ||
	    strlen(base->reference) > PACK_MAX_REFERENCE)
		return error_set(err, EINVAL,
				 "%s: no relative path leads to its base, %s; the two must lie in "
				 "one bucket, or both on this machine",
				 name, base->path);
	writer->compress = true;
	writer->base = TAKE(base);
	return 0;
}

static int open_base(struct base *base, const char *name, struct ckptfs_error *err)
{
	const struct ckptfs_options options = { .only_tensors = true };

	TRY(error_prefix(err, format_open(base->path, &options, NULL, &base->catalog, err),
			 "%s: its base", name));
	return check_chain(base->catalog, base->own_path, err);
}

static int list_extents(const struct catalog *contents, struct extents *extents,
			struct ckptfs_error *err)
{
	for (size_t i = 0; i < contents->tensors.count; i++) {
		const struct tensor *tensor = contents->tensors.items[i];

		for (size_t c = 0; c < tensor->chunks.count; c++)
			TRY(extents_add(extents, tensor, &tensor->chunks.items[c], err));
	}
	extents_sort(extents);
	return 0;
}

/*
 * A model that was loaded from a pack is updated by name, without reading the pack. So all names
 * of an extent must have held the same there. Returns whether a frame of changes may be unstacked.
 */
static bool find_new_frames(const struct ckptfs_writer *writer, struct base *base)
{
	const struct extents *extents = &base->extents;
	bool is_pack = packs_of(base->catalog), is_unstacked = false;

	for (size_t i = 0; i < extents->count; i++) {
		struct extent *extent = &extents->items[i];

		if (extent->base && (extent->base->has_holes || (is_pack && extent->is_disputed)))
			extent->base = NULL;
		base->tensor_bytes += extent->length;
		base->changed += extent->base ? 0 : extent->length;
	}
	for (size_t i = 0; i < writer->pieces.count; i++) {
		const struct piece *piece = &writer->pieces.items[i];
		size_t at = extents_after(extents, piece->offset);
		uint64_t end = div_up(piece->offset + piece->size, FRAME_SIZE);

		if (at < extents->count && extents->items[at].offset == piece->offset &&
		    extents->items[at].base)
			continue;
		for (uint64_t number = piece->offset / FRAME_SIZE; number < end; number++)
			base->is_new[number] = true;
	}
	for (uint64_t number = base->stacked; number < pack_frame_count(&writer->header); number++)
		is_unstacked |= !base->is_new[number];
	return is_unstacked;
}

int base_prepare(struct ckptfs_writer *writer, struct ckptfs_error *err)
{
	struct pack_header *header = &writer->header;
	struct base *base = writer->base;
	const struct packs *packs;
	const struct pack *below;
	int rc;

	if (!base)
		return 0;
	rc = open_base(base, writer->file.path, err);
	if (rc < 0 && !writer->in_series)
		return rc;
	if (rc < 0) {
		base_free(TAKE(writer->base));
		return 0;
	}
	packs = packs_of(base->catalog);
	base->is_new = calloc(pack_frame_count(header) + 1, sizeof(*base->is_new));
	if (!base->is_new)
		return error_no_memory(err);
	TRY(list_extents(writer->contents, &base->extents, err));
	below = delta_stack(base->catalog, header->part, &base->extents, &base->stacked);
	if (below && writer->recall && writer->recall->checksum == below->header.checksum)
		base->recall = writer->recall;
	extents_match(&base->extents, base->catalog);
	if (find_new_frames(writer, base) && packs &&
	    deepest(base->catalog)->unstacked >= MAX_UNSTACKED) {
		base_free(TAKE(writer->base));
		return 0;
	}
	header->features |= PACK_FEATURE_DELTA;
	header->base_id = packs ? packs->id : 0;
	header->reference_size = strlen(base->reference);
	header->reference_checksum = pack_checksum(base->reference, header->reference_size, 0);
	return 0;
}

int base_read(const struct base *base, struct engine *engine, const struct span *span,
	      struct ckptfs_error *err)
{
	const struct chain_reader reader = { .run = transfer_run,
					     .outer = &(struct transfer){ .engine = engine } };
	struct span unknown[SLOT_FRAMES];
	size_t count = 0;

	for (uint64_t at = 0; at < span->length; at += FRAME_SIZE) {
		const struct span frame = { span->offset + at, FRAME_SIZE, span->data + at };
		uint64_t number = frame.offset / FRAME_SIZE;

		if (base->is_new[number])
			continue;
		if (base->recall && number < base->stacked && base->recall->frames[number].data) {
			frame_decode(&base->recall->frames[number], frame.data);
			extents_clear_gaps(&base->extents, &frame);
		} else if (count &&
			   unknown[count - 1].offset + unknown[count - 1].length == frame.offset) {
			unknown[count - 1].length += FRAME_SIZE;
		} else {
			unknown[count++] = frame;
		}
	}
	return chain_read_base(&reader, base->catalog, &base->extents, unknown, count, err);
}

int base_encode(struct base *base, struct encoder *encoder, uint64_t number, const uint8_t *before,
		const struct draft *draft, struct stored_frame *out)
{
	uint32_t width = changes_width_of(draft->dtype), length, count;
	const uint8_t *after = draft->data;

	if (base->is_new[number])
		return encoder_encode(encoder, draft, out);
	if (!encoder->changes &&
	    !(encoder->changes = aligned_alloc(FRAME_ALIGN, CHANGES_MAX + FRAME_SIZE)))
		return -ENOMEM;
	if (draft->ranked && *draft->ranked) {
		after = encoder->changes + CHANGES_MAX;
		rank_decode(draft->data, encoder->changes + CHANGES_MAX, draft->size);
	}
	length = changes_encode(width, before, after, draft->used, encoder->changes, &count);
	base->changed += (uint64_t)count * width;
	if (!length || length > draft->used / SURELY_SMALLER) {
		TRY(encoder_encode(encoder, draft, out));
		/* A frame that is stored whole needs nothing of the chain, which is worth a
		 * quarter. */
		if (!length || length > out->length - out->length / 4)
			return 0;
	}
	((struct changes_head *)encoder->changes)->before =
		pack_checksum(before, draft->size, number);
	*out = (struct stored_frame){ encoder->changes, length, PACK_CHANGES };
	return 0;
}
