/*
 * The writer behind ckptfs.h. Each thing added becomes a piece: a range of the pack's address
 * space, and the place from which to fill it. Nothing is read or written until the end.
 */
#pragma once

#include "engine/engine.h"
#include "format/pack/stored.h"
#include "plan/request.h"
#include "store/audience.h"
#include "write/output.h"

/* What one thread fills, codes and writes at a time. */
#define BATCH_SIZE BLOCK_SIZE_BYTES
#define BATCH_FRAMES (BATCH_SIZE / FRAME_SIZE)

/* A box of a catalog's tensor or, without a catalog, bytes in memory. Unused fields are zero. */
struct origin {
	const struct catalog *catalog;
	const struct tensor *tensor;
	const int64_t *start, *size;
	const void *data;
	enum ckptfs_memory memory;
	bool steady; /* as for ckptfs_writer_add_steady() */
};

struct piece {
	uint64_t offset, size;
	enum ckptfs_dtype dtype;
	struct origin origin;
	struct gpu *gpu; /* found when writing begins */
};

/* A list of the index, in its stored form. */
struct entry_list {
	uint32_t count;
	struct buf entries;
};

struct ckptfs_writer {
	struct output out;
	struct pack_header header;
	struct engine_settings settings;
	bool compress, in_series, finished;
	struct base *base;     /* of a delta */
	struct recall *recall; /* of a series, while it is written */
	/* Checks names and boxes as the reader will. A chunk's item holds its piece's offset. */
	struct catalog *contents;
	struct file file;
	struct store space;
	struct entry_list values, assets;
	ARRAY(struct piece) pieces;	  /* in ascending order, once writing begins */
	uint64_t end, bytes;		  /* of the last piece, and of all together */
	uint64_t dtype_ends[DTYPE_COUNT]; /* of the last piece in each dtype's newest frame */
	struct table stored;		  /* from the identity of a piece's bytes to its offset */
	struct catalog *asset_files;
	bool has_subfolders; /* some asset lies in one */
	/* If set, it can veto the pack once all has been read. */
	int (*approve)(void *arg, struct progress *progress, struct ckptfs_error *err);
	void *approve_arg;
	struct caller_streams streams;
	struct task task;
	bool running;		   /* the task is yet to be waited for */
	struct snapshot *snapshot; /* of a writer that was started */
};

DEFINE_CLEANUP(struct ckptfs_writer, ckptfs_writer_free)

/* ckptfs_writer_new() for a pack that is open to nobody but `readers`. */
int writer_new_for(const char *path, unsigned flags, const struct ckptfs_options *options,
		   struct audience readers, struct ckptfs_writer **out, struct ckptfs_error *err);

/*
 * The catalog that these take from must outlive the writer's work. A tensor is listed where it is
 * first declared; boxes lie in the file in the order in which they are added.
 */
int writer_declare(struct ckptfs_writer *writer, const struct tensor *tensor,
		   struct ckptfs_error *err);
int writer_add_box(struct ckptfs_writer *writer, const struct catalog *catalog,
		   const struct tensor *tensor, const struct box *box, struct ckptfs_error *err);
/* ckptfs_writer_add_tensor() from any origin. A box is cast to the source's dtype. */
int writer_add_source(struct ckptfs_writer *writer, const struct ckptfs_source *source,
		      struct origin origin, struct ckptfs_error *err);
int writer_add_values_and_assets(struct ckptfs_writer *writer, const struct catalog *catalog,
				 struct ckptfs_error *err);

/* Refuses overlaps; holes if the tensors must be `whole`; repeats unless they are `replicas`. */
int writer_check_tensors(struct catalog *contents, bool whole, bool replicas,
			 struct ckptfs_error *err);

/* Ends the adding; -EINVAL if it has ended before. */
int writer_close(struct ckptfs_writer *writer, struct ckptfs_error *err);
/* Puts the pieces in order, finds their devices, and waits for the work queued there. */
int writer_find_sources(struct ckptfs_writer *writer, struct gpus *gpus, struct ckptfs_error *err);
/* The first piece that ends after `offset`, once they are in order. */
const struct piece *writer_piece_after(const struct ckptfs_writer *writer, uint64_t offset);
/* A task's work: all from the header to the name. */
int writer_write_pack(void *writer, struct progress *progress, struct ckptfs_error *err);

/*
 * Fills, encodes and writes every frame, in order if the output needs that.
 * Gives their table and the aligned offset after them.
 */
int writer_write_frames(struct ckptfs_writer *writer, struct pack_frame *frames, uint64_t *end,
			struct progress *progress, struct ckptfs_error *err);
