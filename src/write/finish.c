#include "write/finish.h"

#include "format/pack/entries.h"
#include "write/base.h"
#include "write/batches.h"

static void put_list(struct buf *index, const struct entry_list *list)
{
	buf_add(index, &list->count, sizeof(list->count));
	if (list->count)
		buf_add(index, list->entries.data, list->entries.len);
	index->failed |= list->entries.failed;
}

/* The table of frames is left blank. */
static int draft_index(const struct ckptfs_writer *writer, struct buf *index,
		       struct ckptfs_error *err)
{
	buf_extend(index, pack_frame_count(&writer->header) * sizeof(struct pack_frame));
	pack_put_tensors(index, writer->contents);
	put_list(index, &writer->values);
	put_list(index, &writer->assets);
	pack_put_additions(index, writer->contents);
	if (writer->base) {
		pack_put_further(index, writer->base->catalog);
		buf_extend(index, PACK_CHANGED_SIZE);
	}
	if (index->len > PACK_MAX_INDEX_SIZE)
		return error_set(err, EFBIG, "%s: its index is past the limit of 4 GiB",
				 writer->file.path);
	return buf_check(index, err);
}

/* Writes bytes of any length and alignment, with zeros to the end of their last page. */
static int write_padded(const struct output *out, const void *data, size_t len, uint64_t offset,
			struct ckptfs_error *err)
{
	size_t padded = round_up(len, IO_ALIGN);
	AUTO_FREE char *pages = aligned_alloc(IO_ALIGN, padded);

	if (!pages)
		return error_no_memory(err);
	memcpy(pages, data, len);
	memset(pages + len, 0, padded - len);
	return output_write(out, pages, padded, offset, err);
}

static int write_header(struct ckptfs_writer *writer, size_t index_size, struct ckptfs_error *err)
{
	char page[IO_ALIGN] = { 0 };
	struct pack_header front;

	writer->header.version = PACK_VERSION;
	writer->header.index_size = index_size;
	front = pack_header_front(&writer->header);
	memcpy(page, &front, sizeof(front));
	if (writer->base)
		memcpy(page + sizeof(front), writer->base->reference, front.reference_size);
	return write_padded(&writer->out, page, sizeof(page), 0, err);
}

/* Seals the index, and writes it with the trailer. */
static int write_end(struct ckptfs_writer *writer, struct buf *index, struct ckptfs_error *err)
{
	struct pack_header *header = &writer->header;

	if (writer->base)
		pack_put_changed(index->data + index->len - PACK_CHANGED_SIZE,
				 writer->base->changed, writer->base->tensor_bytes);
	pack_header_seal(header, PACK_MAGIC, index->data, index->len);
	buf_add(index, header, sizeof(*header));
	TRY(buf_check(index, err));
	return (writer->out.sequential ? output_write : write_padded)(
		&writer->out, index->data, index->len, header->index_offset, err);
}

int writer_write_pack(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct ckptfs_writer *writer = arg;
	struct pack_header *header = &writer->header;
	CLEANUP(buf_free) struct buf index = { 0 };
	int rc;

	progress->total = writer->bytes;
	header->features |= writer->has_subfolders ? PACK_FEATURE_SUBFOLDERS : 0;
	header->data_size = round_up(writer->end, IO_ALIGN);
	TRY(writer_check_tensors(writer->contents, !(header->features & PACK_FEATURE_PART), false,
				 err));
	TRY(base_prepare(writer, err));
	TRY(draft_index(writer, &index, err));
	rc = output_reserve(&writer->out,
			    IO_ALIGN + header->data_size + index.len + sizeof(*header), err);
	/* What has no room as it is may have room when compressed. */
	if (!writer->compress)
		TRY(rc);
	TRY(write_header(writer, index.len, err));
	TRY(writer_write_frames(writer, (struct pack_frame *)index.data, &header->index_offset,
				progress, err));
	/* A pipe cannot take its bytes back, but without a trailer they are no pack. */
	if (writer->approve)
		TRY(writer->approve(writer->approve_arg, progress, err));
	TRY(progress_check(progress, err));
	TRY(write_end(writer, &index, err));
	return output_publish(&writer->out, header->index_offset + index.len, err);
}

int ckptfs_writer_finish(struct ckptfs_writer *writer, ckptfs_progress_fn progress, void *arg,
			 struct ckptfs_error *err)
{
	int rc = 0;

	if (!writer->running) {
		TRY(writer_close(writer, err));
		writer->task = (struct task){ .run = writer_write_pack, .arg = writer };
		rc = task_start(&writer->task, err);
	}
	if (rc == 0)
		rc = task_wait(&writer->task, progress, arg, err);
	writer->running = false;
	output_close(&writer->out);
	return rc;
}
