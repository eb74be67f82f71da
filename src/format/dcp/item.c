#include "format/dcp/item.h"

#include "format/compare.h"
#include "format/dcp/zstd_item.h"
#include "format/faults.h"
#include "format/torch/file.h"

/* All that precedes a tensor's bytes: usually, and at the widest alignment of a zip's members. */
#define USUAL_FRONT (96 * KIB)
#define LARGEST_FRONT (512 * KIB)

static int read_front(struct torch_file *file, const struct source *frame, size_t size,
		      struct ckptfs_error *err)
{
	AUTO_FREE void *bytes = malloc(size);
	struct source front;
	int rc;

	if (!bytes)
		return error_no_memory(err);
	TRY(zstd_read_front(frame, bytes, &size, err));
	if (!size)
		return error_set(err, ENOTSUP, "%s: safetensors items with zstd are not supported",
				 frame->name);
	front = source_of_memory(frame->name, bytes, size);
	rc = torch_file_read_front(file, &front, err);
	file->source = file->zip.source = frame; /* only its name is needed from here on */
	return rc;
}

static int read_compressed(struct torch_file *file, const struct source *frame,
			   struct ckptfs_error *err)
{
	int rc = read_front(file, frame, USUAL_FRONT, err);

	if (rc != -EBADMSG)
		return rc;
	torch_file_free(file);
	*file = (struct torch_file){ 0 };
	return read_front(file, frame, LARGEST_FRONT, err);
}

static int find_bytes(const struct tensor *tensor, const struct chunk *chunk,
		      const struct source *item, struct torch_tensor *stored,
		      struct torch_extent *extent, struct ckptfs_error *err)
{
	CLEANUP(torch_file_free) struct torch_file file = { 0 };

	TRY(chunk->item.kind == DCP_ZSTD ? read_compressed(&file, item, err) :
					   torch_file_read(&file, item, err));
	if (!torch_is_tensor(&file.pickle, file.pickle.root))
		return error_set(err, EBADMSG,
				 "%s: the stored item disagrees with the metadata: it is no tensor",
				 item->name);
	TRY(error_prefix(err, torch_tensor_decode(&file.pickle, file.pickle.root, stored, err),
			 "%s", item->name));
	if (stored->dtype != tensor->stored || stored->ndim != tensor->ndim ||
	    memcmp(stored->shape, chunk->size, (size_t)tensor->ndim * sizeof(int64_t)) != 0)
		return error_set(err, EBADMSG,
				 "%s: the stored item disagrees with the metadata in %s",
				 item->name, stored->dtype != tensor->stored ? "dtype" : "shape");
	return torch_file_locate(&file, stored, extent, err);
}

int dcp_locate(const struct catalog *catalog, const struct tensor *tensor, struct chunk *chunk,
	       const struct source *item, struct ckptfs_error *err)
{
	const struct store *store = chunk->item.store;
	struct torch_tensor stored;
	struct torch_extent extent = { 0 };
	int rc = find_bytes(tensor, chunk, item, &stored, &extent, err);

	if (rc < 0)
		return blame_entry(err, rc, item->name, "tensor", tensor->name);
	if (chunk->item.kind == DCP_ZSTD)
		store = zstd_store_new(catalog->state, &chunk->item, extent.offset + extent.room);
	else
		extent.offset += chunk->item.offset;
	if (!store)
		return error_no_memory(err);
	return chunk_place(tensor, chunk, store, extent.offset, extent.room, stored.strides,
			   extent.fixups, err);
}

struct open_item {
	struct io io;
	struct source stored, decoded;
	const struct source *content; /* one of those, after zstd_source_unwrap() */
};

static void item_open(struct open_item *open, const struct item *item)
{
	open->stored = source_of_store(item->store, &open->io, item->offset, item->length);
	open->content = &open->stored;
}

static void item_close(struct open_item *open)
{
	zstd_source_close(&open->decoded);
	io_free(&open->io);
}

/* Where an item's content has its values: those of a tensor, or all of it without one. */
struct values {
	struct open_item open;
	struct torch_extent extent;
	int64_t strides[CKPTFS_MAX_DIMS];
};

static void values_close(struct values *values)
{
	item_close(&values->open);
}

static int values_open(struct values *values, const struct tensor *tensor,
		       const struct chunk *chunk, struct ckptfs_error *err)
{
	struct open_item *open = &values->open;
	struct torch_tensor stored;

	item_open(open, &chunk->item);
	if (chunk->item.kind == DCP_ZSTD)
		TRY(zstd_source_unwrap(&open->content, &open->decoded, err));
	values->extent.room = open->content->size;
	if (!tensor)
		return 0;
	dense_strides(tensor->stored, tensor->ndim, chunk->size, values->strides);
	if (chunk->item.kind == DCP_SAFETENSORS)
		return 0;
	TRY(find_bytes(tensor, chunk, &open->stored, &stored, &values->extent, err));
	for (int d = 0; d < tensor->ndim; d++)
		if (chunk->size[d] > 1)
			values->strides[d] = stored.strides[d];
	return 0;
}

/* For items that may have been written with different settings. */
static int values_match(const struct tensor *tensor, const struct chunk *left,
			const struct chunk *right, struct ckptfs_error *err)
{
	CLEANUP(values_close) struct values a = { 0 }, b = { 0 };
	uint64_t reach;

	TRY(values_open(&a, tensor, left, err));
	TRY(values_open(&b, tensor, right, err));
	reach = a.extent.room;
	if (a.extent.fixups != b.extent.fixups ||
	    memcmp(a.strides, b.strides, sizeof(a.strides)) != 0 ||
	    (tensor ? strides_reach(tensor->stored, tensor->ndim, left->size, a.strides, &reach) <
			      0 :
		      b.extent.room != reach))
		return 0;
	return sources_match(a.open.content, a.extent.offset, b.open.content, b.extent.offset,
			     reach, err);
}

/* 1 if the zip's directory has a CRC of the tensor's bytes. Writers can turn those off. */
static int has_crc(struct ranks *ranks, const struct tensor *tensor, const struct chunk *chunk,
		   struct ckptfs_error *err)
{
	static const int answers[] = { 0, 1 };
	const size_t key_len = offsetof(struct item, kind);
	const int *answer = table_get(&ranks->memo, &chunk->item, key_len);
	CLEANUP(values_close) struct values values = { 0 };

	if (answer)
		return *answer;
	TRY(values_open(&values, tensor, chunk, err));
	answer = &answers[values.extent.crc != 0];
	return table_put(&ranks->memo, &chunk->item, key_len, answer) ? error_no_memory(err) :
									*answer;
}

static int bytes_match(struct ranks *ranks, const struct tensor *tensor, const struct chunk *lowest,
		       const struct chunk *own, struct ckptfs_error *err)
{
	struct item a = lowest->item, b = own->item;
	int by_crc = 0;

	if (a.length != b.length || a.kind != b.kind)
		return 0;
	if (tensor && a.kind == DCP_ZIP && a.length > SMALL_ITEM)
		TRY(by_crc = has_crc(ranks, tensor, lowest, err));
	if (!by_crc)
		return items_match(&ranks->comparer, &a, &b, a.length, err);
	a.offset += a.length - LOCATE_PREFETCH;
	b.offset += b.length - LOCATE_PREFETCH;
	return items_match(&ranks->comparer, &a, &b, LOCATE_PREFETCH, err);
}

/* An item that is damaged differs, and fails only for the rank that reads it. */
int dcp_copies_match(struct ranks *ranks, const struct tensor *tensor, const struct chunk *lowest,
		     const struct chunk *own, struct ckptfs_error *err)
{
	int same = bytes_match(ranks, tensor, lowest, own, err) ?:
			   values_match(tensor, lowest, own, err);

	return is_bad_content(same) ? 0 : same;
}

static int verify_item(struct audit *audit, const struct item *item, struct ckptfs_error *err)
{
	CLEANUP(item_close) struct open_item open = { 0 };
	CLEANUP(zip_free) struct zip zip = { 0 };
	const struct crc_log *log;

	if (item->kind == DCP_SAFETENSORS) {
		audit->found_bare = true;
		return 0;
	}
	item_open(&open, item);
	TRY(zstd_source_unwrap(&open.content, &open.decoded, err));
	TRY(zip_read(&zip, open.content, err));
	log = open.content == &open.stored ? item->store->file->crc_log : NULL;
	for (size_t i = 0; i < zip.count; i++) {
		int bare = zip_verify(&zip, &zip.members[i], log, item->offset, err);

		TRY(bare);
		if (bare)
			audit->found_bare = true;
	}
	return 0;
}

struct subject {
	const char *kind, *name;
	const struct item *item;
};

struct subjects {
	struct audit *audit;
	ARRAY(struct subject) all;
};

static void subjects_free(struct subjects *subjects)
{
	free(subjects->all.items);
}

static int add_subjects(struct subjects *subjects, const char *kind, const char *name,
			const struct tensor *stored, struct ckptfs_error *err)
{
	size_t replicas = subjects->audit->damaged ? stored->replica_count : 0;

	for (size_t i = 0; i < stored->chunks.count + replicas; i++) {
		struct subject *subject = ARRAY_PUSH(&subjects->all);

		if (!subject)
			return error_no_memory(err);
		*subject = (struct subject){ kind, name, &stored->chunks.items[i].item };
	}
	return 0;
}

static int compare_subjects(const void *left, const void *right)
{
	const struct item *a = ((const struct subject *)left)->item;
	const struct item *b = ((const struct subject *)right)->item;

	return COMPARE((uintptr_t)a->store, (uintptr_t)b->store) ?: COMPARE(a->offset, b->offset);
}

static int verify_subject(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct subjects *subjects = arg;
	const struct subject *subject = &subjects->all.items[index];
	int rc;

	if (index && !compare_subjects(subject - 1, subject))
		return 0;
	rc = verify_item(subjects->audit, subject->item, err);
	blame_entry(err, rc, subject->item->store->file->path, subject->kind, subject->name);
	return audit_report(subjects->audit, rc, err);
}

int dcp_verify(struct audit *audit, struct ckptfs_error *err)
{
	CLEANUP(subjects_free) struct subjects subjects = { .audit = audit };
	const struct catalog *catalog = audit->catalog;

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		TRY(add_subjects(&subjects, "tensor", tensor->name, tensor, err));
	}
	for (size_t i = 0; i < catalog->values.count; i++) {
		const struct value *value = catalog->values.items[i];

		if (value->blob.stored)
			TRY(add_subjects(&subjects, "value", value->name, value->blob.stored, err));
	}
	if (!subjects.all.count)
		return 0;
	qsort(subjects.all.items, subjects.all.count, sizeof(struct subject), compare_subjects);
	return workers_for(audit->workers, subjects.all.count, audit->width, verify_subject,
			   &subjects, audit->progress, err);
}
