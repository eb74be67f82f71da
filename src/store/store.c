#include "store/store.h"

#include <xxhash.h>

#include "store/io.h"

void store_init(struct store *store, const struct file *file, const struct store_codec *codec,
		uint64_t part, uint64_t size)
{
	uint64_t seed = codec ? part + 1 : 0;

	*store = (struct store){ .file = file,
				 .codec = codec,
				 .size = size,
				 .key = XXH3_64bits_withSeed(&file->id, sizeof(file->id), seed) };
}

int store_read(const struct store *store, struct io *io, const struct span *spans, size_t count,
	       struct ckptfs_error *err)
{
	TRY(io_open(io, store->file, err));
	if (!store->codec)
		return io_read(io, spans, count, err);
	return io_scratch(io) ? store->codec->decode(store, io, spans, count, err) :
				error_no_memory(err);
}

int store_peek(const struct store *store, struct io *io, void *to, size_t len, uint64_t offset,
	       struct ckptfs_error *err)
{
	AUTO_FREE uint8_t *memory = NULL;
	uint64_t grain, end = offset + len;

	TRY(io_open(io, store->file, err));
	if (!store->codec)
		return store->file->backend->peek(io, to, len, offset, err);
	grain = store->codec->grain;
	memory = aligned_alloc(IO_ALIGN, grain);
	if (!memory)
		return error_no_memory(err);
	for (uint64_t at = offset, length; at < end; at += length) {
		struct span span = { round_down(at, grain), grain, memory };

		length = MIN(end, span.offset + grain) - at;
		TRY(store_read(store, io, &span, 1, err));
		memcpy((char *)to + (at - offset), memory + (at - span.offset), length);
	}
	return 0;
}

static int read_store(const struct source *source, void *to, size_t len, uint64_t offset,
		      struct ckptfs_error *err)
{
	return store_peek(source->data, source->io, to, len, source->offset + offset, err);
}

struct source source_of_store(const struct store *store, struct io *io, uint64_t offset,
			      uint64_t size)
{
	return (struct source){ store->file->path, size, read_store, store, io, offset };
}
