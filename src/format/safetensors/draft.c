#include "format/safetensors/draft.h"

#include <endian.h>

#define DATA_ALIGN 64
#define METADATA_KEY "__metadata__"

int safetensors_check(const char *path, const struct tensor *tensor, const char *name, size_t len,
		      struct ckptfs_error *err)
{
	if (!dtype_is_in_safetensors(tensor->dtype))
		return tensor_error(err, ENOTSUP, path, tensor,
				    "safetensors has no dtype %s (%s); leave it out with exclude",
				    dtypes[tensor->dtype].name, dtypes[tensor->dtype].torch_name);
	if (!utf8_is_valid(name, len) ||
	    (len == strlen(METADATA_KEY) && !memcmp(name, METADATA_KEY, len)))
		return tensor_error(err, ENOTSUP, path, tensor,
				    "safetensors does not allow this name");
	return 0;
}

static unsigned alignment(const struct tensor *tensor)
{
	unsigned size = dtypes[tensor->dtype].cell_size;

	return size & -size;
}

int safetensors_compare(const struct tensor *a, const struct tensor *b)
{
	return COMPARE(alignment(b), alignment(a)) ?: COMPARE(a->index, b->index);
}

void safetensors_begin(struct buf *head)
{
	buf_extend(head, sizeof(uint64_t));
	buf_puts(head, "{");
}

void safetensors_add(struct buf *head, const struct tensor *tensor, const char *name, size_t len,
		     uint64_t offset)
{
	buf_add_json(head, name, len);
	buf_printf(head, ":{\"dtype\":\"%s\",\"shape\":[", dtypes[tensor->dtype].name);
	for (int d = 0; d < tensor->ndim; d++)
		buf_printf(head, "%s%" PRId64, d ? "," : "", tensor->shape[d]);
	buf_printf(head, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]},", offset,
		   offset + tensor_bytes(tensor));
}

int safetensors_end(struct buf *head, uint64_t metadata_size, struct ckptfs_error *err)
{
	uint64_t length;

	buf_puts(head, "\"" METADATA_KEY "\":");
	length = head->len + metadata_size + 1;
	buf_printf(head, "%*s", (int)(round_up(length, DATA_ALIGN) - length), "");
	TRY(buf_check(head, err));
	length = htole64(round_up(length, DATA_ALIGN) - sizeof(length));
	memcpy(head->data, &length, sizeof(length));
	return 0;
}
