/* One file as torch.save writes it, a zip or the legacy stream: its pickle and its storages. */
#pragma once

#include "format/torch/tensor.h"
#include "parse/zip.h"
#include "store/io.h"

struct torch_file {
	const struct source *source;
	struct pickle pickle;
	bool is_legacy, is_big_endian;
	struct zip zip;
	struct legacy_storage *storages;
	struct table storage_keys;
};

/* Where a tensor's first element lies in the source, and the rest of its storage from there. */
struct torch_extent {
	uint64_t offset, room;
	unsigned fixups;
	uint32_t crc; /* of the whole storage; 0 if there is none */
};

bool torch_file_probe(const uint8_t *head, size_t head_len, uint64_t file_size);
/* Where a zip's directory probably lies, for path_expect(). */
struct span torch_file_directory_range(const uint8_t *head, size_t len, uint64_t file_size);

int torch_file_read(struct torch_file *file, const struct source *source, struct ckptfs_error *err);
/* From only the beginning of a zip that holds one tensor. */
int torch_file_read_front(struct torch_file *file, const struct source *front,
			  struct ckptfs_error *err);
void torch_file_free(struct torch_file *file);

/* Starts the small reads that locating every tensor takes, so that they do not wait in turn. */
void torch_file_prefetch(const struct torch_file *file);
int torch_file_locate(const struct torch_file *file, const struct torch_tensor *tensor,
		      struct torch_extent *extent, struct ckptfs_error *err);
