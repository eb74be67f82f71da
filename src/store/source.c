#include "store/source.h"

#include "store/backend.h"

static int read_file(const struct source *source, void *to, size_t len, uint64_t offset,
		     struct ckptfs_error *err)
{
	const struct file *file = source->data;

	TRY(io_open(source->io, file, err));
	return file->backend->peek(source->io, to, len, offset, err);
}

static int read_store(const struct source *source, void *to, size_t len, uint64_t offset,
		      struct ckptfs_error *err)
{
	return store_peek(source->data, source->io, to, len, source->offset + offset, err);
}

static int read_memory(const struct source *source, void *to, size_t len, uint64_t offset,
		       struct ckptfs_error *err)
{
	(void)err;
	memcpy(to, (const char *)source->data + offset, len);
	return 0;
}

struct source source_of_file(const struct file *file, struct io *io)
{
	return (struct source){ file->path, file->id.size, read_file, file, io, 0 };
}

struct source source_of_store(const struct store *store, struct io *io, uint64_t offset,
			      uint64_t size)
{
	return (struct source){ store->file->path, size, read_store, store, io, offset };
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
