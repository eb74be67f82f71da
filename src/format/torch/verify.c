#include "format/torch/verify.h"

#include "format/faults.h"
#include "format/folder.h"
#include "format/torch/file.h"

/* Where a chunk begins. */
struct place {
	const struct store *store;
	uint64_t offset;
	const struct tensor *tensor;
};

struct inspection {
	struct audit *audit;
	ARRAY(struct place) places; /* sorted */
	const struct catalog_file *file;
	struct zip *zip;
};

static void inspection_free(struct inspection *inspection)
{
	free(inspection->places.items);
}

static int compare_places(const void *left, const void *right)
{
	const struct place *a = left, *b = right;

	return COMPARE((uintptr_t)a->store, (uintptr_t)b->store) ?: COMPARE(a->offset, b->offset);
}

static int find_places(struct inspection *inspection, struct ckptfs_error *err)
{
	const struct catalog *catalog = inspection->audit->catalog;

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];

		for (size_t c = 0; c < tensor->chunks.count + tensor->replica_count; c++) {
			const struct item *item = &tensor->chunks.items[c].item;
			struct place *place;

			if (c >= tensor->chunks.count && !inspection->audit->damaged)
				break;
			place = ARRAY_PUSH(&inspection->places);
			if (!place)
				return error_no_memory(err);
			*place = (struct place){ item->store, item->offset, tensor };
		}
	}
	if (inspection->places.count)
		qsort(inspection->places.items, inspection->places.count, sizeof(struct place),
		      compare_places);
	return 0;
}

/* How many places lie before an offset in the current file. */
static size_t places_before(const struct inspection *inspection, uint64_t offset)
{
	const struct place wanted = { &inspection->file->store, offset, NULL };
	size_t low = 0, high = inspection->places.count;

	while (low < high) {
		size_t middle = (low + high) / 2;

		if (compare_places(&inspection->places.items[middle], &wanted) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Reports a damaged member once for each tensor in it, or else once. */
static int verify_member(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct inspection *inspection = arg;
	struct zip_member *member = &inspection->zip->members[index];
	const struct file *file = &inspection->file->file;
	struct audit *audit = inspection->audit;
	struct ckptfs_error fault;
	size_t first, end;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source = source_of_file(file, &io);
	struct zip zip = *inspection->zip; /* as this thread reads it */
	int rc;

	zip.source = &source;
	rc = zip_locate(&zip, member, err);
	if (rc < 0)
		return audit_report(audit, rc, err);
	first = places_before(inspection, member->data);
	end = places_before(inspection, member->data + member->size);
	if (first == end && !audit->damaged && member->name_len > 5 &&
	    !memcmp(member->name, "data/", 5))
		return 0;
	rc = zip_verify(&zip, member, file->crc_log, 0, err);
	if (rc > 0)
		audit->found_bare = true;
	if (rc >= 0 || first == end)
		return audit_report(audit, MIN(rc, 0), err);
	fault = *err;
	for (const struct tensor *last = NULL; first < end; first++) {
		if (inspection->places.items[first].tensor == last)
			continue;
		last = inspection->places.items[first].tensor;
		*err = fault;
		blame_entry(err, rc, file->path, "tensor", last->name);
		TRY(audit_report(audit, rc, err));
	}
	return 0;
}

static int verify_file(struct inspection *inspection, struct ckptfs_error *err)
{
	const struct file *file = &inspection->file->file;
	CLEANUP(io_free) struct io io = { 0 };
	struct source source = source_of_file(file, &io);
	CLEANUP(torch_file_free) struct torch_file archive = { 0 };
	struct audit *audit = inspection->audit;
	int rc;

	TRY(torch_file_read(&archive, &source, err));
	if (!archive.zip.count)
		audit->found_bare = true;
	torch_file_prefetch(&archive);
	inspection->zip = &archive.zip;
	rc = workers_for(audit->workers, archive.zip.count, audit->width, verify_member, inspection,
			 audit->progress, err);
	inspection->zip = NULL;
	return rc;
}

int torch_verify(struct audit *audit, struct ckptfs_error *err)
{
	CLEANUP(inspection_free) struct inspection inspection = { .audit = audit };

	TRY(find_places(&inspection, err));
	for (size_t i = 0; i < audit->catalog->files.count; i++) {
		const struct catalog_file *file = inspection.file = audit->catalog->files.items[i];

		if (file->role != FILE_ASSET && !has_suffix(file->file.path, ".json"))
			TRY(verify_file(&inspection, err));
	}
	return 0;
}
