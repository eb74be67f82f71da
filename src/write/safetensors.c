#include "write/safetensors.h"

#include "format/safetensors/draft.h"
#include "write/batches.h"

static int compare_tensors(const void *a, const void *b)
{
	return safetensors_compare(*(struct tensor *const *)a, *(struct tensor *const *)b);
}

static int compare_offsets(const void *offset, const void *piece)
{
	return COMPARE(*(const uint64_t *)offset, ((const struct piece *)piece)->offset);
}

static int draft_header(const struct catalog *contents, struct buf *head, struct ckptfs_error *err)
{
	uint64_t offset = 0;

	safetensors_begin(head);
	for (size_t i = 0; i < contents->tensors.count; i++) {
		const struct tensor *tensor = contents->tensors.items[i];

		TRY(safetensors_check(contents->path, tensor, tensor->name, tensor->name_len, err));
		safetensors_add(head, tensor, tensor->name, tensor->name_len, offset);
		offset += tensor_bytes(tensor);
	}
	if (head->len > SAFETENSORS_HEADER_ROOM)
		return error_set(err, EFBIG, "%s: its header is past the limit of 100 MB",
				 contents->path);
	TRY(safetensors_end(head, strlen(USUAL_METADATA), err));
	buf_puts(head, USUAL_METADATA "}");
	return buf_check(head, err);
}

/* Makes the address space the file itself: the header, then every tensor without gaps. */
static int move_pieces(struct ckptfs_writer *writer, const struct buf *head,
		       struct ckptfs_error *err)
{
	const struct catalog *contents = writer->contents;
	struct piece *pieces = calloc(contents->tensors.count + 1, sizeof(*pieces));
	size_t count = 0;

	if (!pieces)
		return error_no_memory(err);
	pieces[count++] = (struct piece){ .size = head->len, .origin.data = head->data };
	writer->end = head->len;
	for (size_t i = 0; i < contents->tensors.count; i++) {
		const struct tensor *tensor = contents->tensors.items[i];

		if (!tensor->chunks.count)
			continue;
		pieces[count] = *(const struct piece *)bsearch(
			&tensor->chunks.items->item.offset, writer->pieces.items,
			writer->pieces.count, sizeof(*pieces), compare_offsets);
		pieces[count].offset = writer->end;
		writer->end += pieces[count++].size;
	}
	free(writer->pieces.items);
	writer->pieces.items = pieces;
	writer->pieces.count = writer->pieces.capacity = count;
	return 0;
}

static int write_file(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	struct ckptfs_writer *writer = arg;
	struct catalog *contents = writer->contents;
	CLEANUP(buf_free) struct buf head = { 0 };
	uint64_t end;

	if (contents->tensors.count)
		qsort(contents->tensors.items, contents->tensors.count, sizeof(struct tensor *),
		      compare_tensors);
	TRY(draft_header(contents, &head, err));
	TRY(move_pieces(writer, &head, err));
	progress->total = writer->header.data_size = writer->end;
	TRY(output_reserve(&writer->out, writer->end, err));
	TRY(writer_write_frames(writer, NULL, &end, progress, err));
	TRY(progress_check(progress, err));
	return output_publish(&writer->out, writer->end, err);
}

int writer_finish_safetensors(struct ckptfs_writer *writer, ckptfs_progress_fn progress, void *arg,
			      struct ckptfs_error *err)
{
	struct task task = { .run = write_file, .arg = writer };

	writer->finished = true;
	TRY(task_start(&task, err));
	return task_wait(&task, progress, arg, err);
}
