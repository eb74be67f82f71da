/*
 * A store is an address space that holds tensor bytes. A plain one is just a file. A coded one
 * lies behind checksums or compression, and its format supplies the function that decodes it.
 */
#pragma once

#include "store/file.h"
#include "store/source.h"
#include "store/span.h"

struct frame;
struct io;
struct store;

struct store_codec {
	uint32_t grain;	 /* decodes multiples of this: a power of two from 4 to 64 KiB */
	bool sequential; /* cheap only front to back, so one thread takes all of a plan's part */
	bool compressed; /* decoded bytes are worth caching even when the file is */
	bool has_base;	 /* `decode` fails on changes, which only engine/chain.h can read */
	/*
	 * Fills the spans with checked and decoded bytes. They ascend, lie within 4 MiB of one
	 * another, and are aligned to the grain in offset and length and to IO_ALIGN in address.
	 * The last may run past the end of the store. Many threads call this at once, each
	 * with the store's file open in its `io`.
	 */
	int (*decode)(const struct store *store, struct io *io, const struct span *spans,
		      size_t count, struct ckptfs_error *err);
	/*
	 * Optional, with a grain of one frame. Like `decode`, but leaves the frames coded, for a
	 * sink to decode. It ignores the spans' `data`, and packs the frames into `room`, which is
	 * aligned and as large as the spans together. `frames` gets an item for each, in order.
	 */
	int (*frames)(const struct store *store, struct io *io, const struct span *spans,
		      size_t count, uint8_t *room, struct frame *frames, struct ckptfs_error *err);
	/* With `frames`: whether the page cache holds all that the spans need. */
	bool (*is_cached)(const struct store *store, struct io *io, const struct span *spans,
			  size_t count);
};

struct store {
	const struct file *file;
	const struct store_codec *codec; /* NULL for a plain store */
	void *state;			 /* the codec's */
	uint64_t size;
	uint64_t key; /* names these bytes in the cache, across reopenings */
};

/* `part` tells apart the coded stores of one file. */
void store_init(struct store *store, const struct file *file, const struct store_codec *codec,
		uint64_t part, uint64_t size);

/*
 * Fills spans of any store, as its codec or else io_read() asks for them. Leaves a file open in
 * `io`, and no byte may be trusted before io_check().
 */
int store_read(const struct store *store, struct io *io, const struct span *spans, size_t count,
	       struct ckptfs_error *err);
/* The same for any range within the store. It is meant for a little at a time. */
int store_peek(const struct store *store, struct io *io, void *to, size_t len, uint64_t offset,
	       struct ckptfs_error *err);

/* A range of it for a parser. Its file is opened in `io` when it is read. */
struct source source_of_store(const struct store *store, struct io *io, uint64_t offset,
			      uint64_t size);
