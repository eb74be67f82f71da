/* The header of one safetensors file. */
#pragma once

#include "base/dtype.h"
#include "base/table.h"
#include "parse/json.h"
#include "store/span.h"

struct safetensors_entry {
	struct json_text name, dtype_name;
	enum ckptfs_dtype dtype; /* CKPTFS_DTYPE_NONE if it is unknown */
	int ndim;
	const int64_t *shape;
	const int64_t *start;	 /* where DCP says that it lies in a larger tensor, or NULL */
	uint64_t offset, length; /* in the source */
};

/* A string of `__metadata__`. */
struct safetensors_note {
	struct json_text key, value;
};

struct safetensors_header {
	ARRAY(struct safetensors_note) notes;
	ARRAY(struct safetensors_entry) entries; /* in the order of their data */
	struct table names;			 /* after safetensors_index_names() */
	struct arena arena;
};

bool safetensors_probe(const uint8_t *head, size_t head_len, uint64_t file_size);

/* Reads a file that runs from `offset` to the source's end, and checks that the entries tile it. */
int safetensors_read(struct safetensors_header *header, const struct source *source,
		     uint64_t offset, struct ckptfs_error *err);
/* This error does not name the file. */
int safetensors_index_names(struct safetensors_header *header, struct ckptfs_error *err);
void safetensors_free(struct safetensors_header *header);
/* Where a file's header lies, for path_expect(). */
struct span safetensors_header_range(const uint8_t *head, size_t len, uint64_t file_size);
