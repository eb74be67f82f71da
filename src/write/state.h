/* The writer behind ckptfs.h, shared by the steps that fill it and write it out. */
#pragma once

#include "engine/engine.h"
#include "format/pack/stored.h"
#include "write/output.h"
#include "write/pieces.h"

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
	struct pieces pieces;		  /* in ascending order, once writing begins */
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

static inline int writer_find_sources(struct ckptfs_writer *writer, struct gpus *gpus,
				      struct ckptfs_error *err)
{
	return error_prefix(err, pieces_prepare(&writer->pieces, gpus, &writer->streams, err), "%s",
			    writer->file.path);
}
