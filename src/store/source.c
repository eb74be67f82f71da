#include "store/source.h"

static int read_memory(const struct source *source, void *to, size_t len, uint64_t offset,
		       struct ckptfs_error *err)
{
	(void)err;
	memcpy(to, (const char *)source->data + offset, len);
	return 0;
}

struct source source_of_memory(const char *name, const void *data, size_t size)
{
	return (struct source){ .name = name, .size = size, .read = read_memory, .data = data };
}

int source_read(const struct source *source, void *to, size_t len, uint64_t offset,
		struct ckptfs_error *err)
{
	if (offset > source->size || len > source->size - offset)
		return error_set(err, EBADMSG,
				 "%s: truncated: it has %" PRIu64
				 " bytes, but %zu are needed at %" PRIu64,
				 source->name, source->size, len, offset);
	return len ? source->read(source, to, len, offset, err) : 0;
}
