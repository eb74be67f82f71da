/*
 * A catalog's tensors, values and assets as bytes, for the index of a pack and that of a mount.
 * docs/pack-format.md has the grammar. A mount's is compact: it spells every number as LEB128.
 */
#pragma once

#include "catalog/build.h"
#include "catalog/nesting.h"

#define RANGE_ABSENT UINT64_MAX /* as the offset of a value's text or blob */

struct entry_writer {
	struct buf *out;
	bool is_compact;
};

/* A list is its count and then its items. */
void entries_put_count(struct entry_writer writer, size_t count);
void entries_put_string(struct entry_writer writer, const char *text, size_t len);
/* Each of its chunks must follow. */
void entries_put_tensor(struct entry_writer writer, const struct tensor *tensor);
void entries_put_chunk(struct entry_writer writer, const struct tensor *tensor,
		       const struct chunk *chunk, uint64_t offset);
/* A value is its name and the ranges of its text and blob; an asset is its name and one range. */
void entries_put_range(struct entry_writer writer, uint64_t offset, uint64_t size);

struct entry_reader {
	struct catalog *catalog;
	const struct store *store; /* that holds the bytes */
	uint64_t base;		   /* from which offsets count in it */
	const char *at, *end;
	bool is_compact;
	__typeof__(catalog_add_tensor) *add_tensor;
	/* Is told of each chunk, or of NULL for an empty one, and may read what follows it. */
	int (*after_chunk)(struct entry_reader *reader, const struct tensor *tensor,
			   struct chunk *chunk);
	void *arg;
	struct ckptfs_error *err;
	/* private */
	struct tensor_list tensors;
	ARRAY(struct value *) values; /* NULL for one that the catalog had already */
};

void entry_reader_free(struct entry_reader *reader);

/* Reads the three lists into the catalog. */
int entries_take(struct entry_reader *reader);
/* Those that it has read, for nestings_take(). */
struct entry_order entries_order(const struct entry_reader *reader);

int entries_take_count(struct entry_reader *reader, size_t *count);
/* `*text` points into the input. */
int entries_take_string(struct entry_reader *reader, const char **text, size_t *len);
/* Records what is wrong with the index, and yields -EBADMSG. */
int entries_malformed(const struct entry_reader *reader, const char *cause);
