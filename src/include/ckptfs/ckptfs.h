/*
 * libckptfs: open a model checkpoint and load any slices of it into host or CUDA memory.
 *
 * A function that can fail returns 0 or a negative errno, and describes the failure in its last
 * argument, which may be NULL. The library never prints and never exits.
 *
 *   ENODATA      the path holds no checkpoint       EINPROGRESS  its writer has not finished
 *   EBADMSG      the checkpoint is damaged          ENOTSUP      it uses something unsupported
 *   EFBIG        it is past a documented limit      ESTALE       it changed after it was opened
 *   EINVAL       a bad request or option            ECANCELED    the caller cancelled
 *   ENODEV       no usable GPU
 */
#ifndef CKPTFS_CKPTFS_H
#define CKPTFS_CKPTFS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

#define CKPTFS_MAX_DIMS 16

struct ckptfs_error {
	int code;	    /* a positive errno */
	int64_t request;    /* the index of the request at fault, or -1 */
	char message[1024]; /* one line of UTF-8, safe to print on a terminal */
};

const char *ckptfs_version(void);

/*
 * Called about twenty times a second, and once at the end, on the thread that waits for the work.
 * Returning non-zero cancels it.
 */
typedef int (*ckptfs_progress_fn)(void *arg, uint64_t bytes_done, uint64_t bytes_total);

/* ---- Dtypes ---- */

enum ckptfs_dtype {
	CKPTFS_DTYPE_NONE, /* in a request: the tensor's own */
	CKPTFS_BOOL,
	CKPTFS_U8,
	CKPTFS_I8,
	CKPTFS_U16,
	CKPTFS_I16,
	CKPTFS_U32,
	CKPTFS_I32,
	CKPTFS_U64,
	CKPTFS_I64,
	CKPTFS_F16,
	CKPTFS_BF16,
	CKPTFS_F32,
	CKPTFS_F64,
	CKPTFS_C32,
	CKPTFS_C64,
	CKPTFS_C128,
	CKPTFS_F8_E4M3,
	CKPTFS_F8_E5M2,
	CKPTFS_F8_E4M3FNUZ,
	CKPTFS_F8_E5M2FNUZ,
	CKPTFS_F8_E8M0,
	CKPTFS_F4,
	CKPTFS_F6_E2M3,
	CKPTFS_F6_E3M2,
	CKPTFS_F8_E5M3FNU,
	CKPTFS_BC32, /* a pair of BF16 */
};

/* The safetensors spelling, such as "BF16"; NULL for a number that is no dtype. */
const char *ckptfs_dtype_name(enum ckptfs_dtype dtype);
/* Takes safetensors' and PyTorch's spellings in any case; CKPTFS_DTYPE_NONE if unknown. */
enum ckptfs_dtype ckptfs_dtype_parse(const char *name);
unsigned ckptfs_dtype_bits(enum ckptfs_dtype dtype);

/* ---- Options ---- */

struct ckptfs_options;

/* NULL when out of memory. */
struct ckptfs_options *ckptfs_options_new(void);
/*
 * Keys: select, exclude, strip, rename and keep, which add to a list; recipe, dtype, assets, io,
 * block_size, queue_depth, threads, cache, cache_dir and cache_dir_size. Values are spelled as on
 * the command line, and are copied.
 */
int ckptfs_options_set(struct ckptfs_options *options, const char *key, const char *value,
		       struct ckptfs_error *err);
/*
 * A delta's bases are then opened only if a load needs them, which one with ckptfs_load_since()
 * seldom does. So a fault in them is reported by the load.
 */
void ckptfs_options_defer_base(struct ckptfs_options *options);
void ckptfs_options_free(struct ckptfs_options *options);

/* ---- Checkpoints ---- */

/*
 * An open checkpoint. Threads may share it, and a forked child may go on using it for new loads
 * into host memory; to the child, a load that was running is not started. Pointers that it hands
 * out live until it is closed.
 */
struct ckptfs;

/* `path` may be plain or lie in a mount. `options` may be NULL, and may be freed afterwards. */
int ckptfs_open(const char *path, const struct ckptfs_options *options, struct ckptfs **out,
		struct ckptfs_error *err);
/*
 * Opens safetensors files, or torch.save files, as one checkpoint with the first one's assets. A
 * tensor that several hold must be the same in each, or excluded. One path is as ckptfs_open().
 */
int ckptfs_open_files(const char *const *paths, size_t count, const struct ckptfs_options *options,
		      struct ckptfs **out, struct ckptfs_error *err);
/* Free the checkpoint's loads first. */
void ckptfs_close(struct ckptfs *ckpt);

/* "dcp", "safetensors", "torch", "deepspeed" or "pack". */
const char *ckptfs_format(const struct ckptfs *ckpt);

struct ckptfs_tensor_info {
	const char *name; /* ends in a NUL, and may hold others */
	size_t name_len;
	enum ckptfs_dtype dtype;
	int ndim;
	const int64_t *shape; /* counts values, for F4 and F6 too */
	uint64_t nbytes;
	size_t chunk_count;
	size_t tied_to; /* the first tensor with the same stored bytes; else its own index */
};

size_t ckptfs_tensor_count(const struct ckptfs *ckpt);
/* The tensor's index, or -ENOENT. */
int64_t ckptfs_tensor_find(const struct ckptfs *ckpt, const char *name, size_t name_len);
/* These give -ENOENT for an index out of range. */
int ckptfs_tensor_info(const struct ckptfs *ckpt, size_t tensor, struct ckptfs_tensor_info *info);
int ckptfs_tensor_chunk(const struct ckptfs *ckpt, size_t tensor, size_t chunk,
			const int64_t **start, const int64_t **size);

/*
 * Opens the tensor's file in a mount, which processes can map to share one copy. -ENOTSUP on a
 * plain path, or if this handle's dtype option casts the tensor. The caller closes `*fd`.
 */
int ckptfs_tensor_open(struct ckptfs *ckpt, size_t tensor, int *fd, struct ckptfs_error *err);

/* Part `part` of `parts` of a dimension, as DTensor's Shard cuts it. A late part may be empty. */
void ckptfs_shard(int64_t extent, int64_t part, int64_t parts, int64_t *start, int64_t *size);

/* Values are the entries that are not tensors: the step, a learning rate, a config. */
enum ckptfs_value_form {
	CKPTFS_VALUE_TEXT, /* JSON when the value is plain data */
	CKPTFS_VALUE_BLOB, /* the stored bytes; -ENOENT where the format keeps none apart */
};

size_t ckptfs_value_count(const struct ckptfs *ckpt);
/* NULL for an index out of range. `name_len` may be NULL. */
const char *ckptfs_value_name(const struct ckptfs *ckpt, size_t value, size_t *name_len);
int64_t ckptfs_value_find(const struct ckptfs *ckpt, const char *name, size_t name_len);
/* `*data` has a NUL after its `*len` bytes. The caller frees it with free(). */
int ckptfs_value_read(struct ckptfs *ckpt, size_t value, enum ckptfs_value_form form, char **data,
		      size_t *len, struct ckptfs_error *err);

/*
 * Assets are the model's other files: its config, tokenizer, templates and code. A name is a path
 * that stays inside the model's folder. This one holds the safetensors headers' `__metadata__` as
 * a JSON object, if that says more than {"format": "pt"}.
 */
#define CKPTFS_METADATA_ASSET "__metadata__.safetensors.json"

size_t ckptfs_asset_count(const struct ckptfs *ckpt);
/* NULL for an index out of range. */
const char *ckptfs_asset_name(const struct ckptfs *ckpt, size_t asset);
/* -ENOENT if there is none. `*data` has a NUL after its `*len` bytes; free() it. */
int ckptfs_asset_read(struct ckptfs *ckpt, const char *name, char **data, size_t *len,
		      struct ckptfs_error *err);

/* ---- Loads ---- */

enum ckptfs_memory {
	CKPTFS_MEMORY_HOST,
	CKPTFS_MEMORY_CUDA, /* from any allocator, on any device */
};

/* One box of one tensor, and where to put it. Zero is the default of each optional field. */
struct ckptfs_request {
	size_t tensor;
	const int64_t *start, *size; /* one term per dimension; both NULL for the whole tensor */
	void *data;
	uint64_t capacity; /* the bytes that may be written, counted from `data` */
	/*
	 * In bytes; NULL for row-major without gaps. Gaps are never written. For F4 and F6 the last
	 * stride spans a group of values that fills whole bytes: 2 in 1 byte, or 4 in 3.
	 */
	const int64_t *strides;
	enum ckptfs_dtype dtype; /* F64, F32, F16 and BF16 can be cast to one another */
	enum ckptfs_memory memory;
};

/* How a load's bytes travelled. */
enum ckptfs_way {
	CKPTFS_WAY_LOCAL = 1,	     /* this process read the checkpoint's files */
	CKPTFS_WAY_IPC = 2,	     /* a mount's daemon wrote straight into the destinations */
	CKPTFS_WAY_BOUNCE = 4,	     /* it wrote into a device buffer, copied on from there */
	CKPTFS_WAY_MOUNT_READ = 8,   /* this process read from the mount */
	CKPTFS_WAY_UNPINNED = 16,    /* pinning was refused, so uploads were slower */
	CKPTFS_WAY_CUFILE = 32,	     /* io=gds sent reads through libcufile */
	CKPTFS_WAY_GPU_DECODED = 64, /* bytes crossed the link compressed */
	CKPTFS_WAY_NO_KERNEL = 128,  /* they could have, had the GPU's kernels loaded */
	CKPTFS_WAY_UPDATED = 256,    /* only the changes since an earlier load were applied */
};

struct ckptfs_load_report {
	uint64_t bytes;		   /* written to the destinations */
	uint64_t disk_bytes;	   /* read from storage */
	uint64_t page_cache_bytes; /* found in the page cache */
	uint64_t cache_bytes;	   /* found in ckptfs's own cache */
	double seconds;
	unsigned ways;	      /* a set of enum ckptfs_way */
	const char *way;      /* the same in words */
	const char *fallback; /* why the daemon could not upload, or "" */
};

/* A list of requests that run as one plan. Only ckptfs_load_cancel() may overlap other calls. */
struct ckptfs_load;

int ckptfs_load_new(struct ckptfs *ckpt, struct ckptfs_load **out, struct ckptfs_error *err);
/* Checks and copies the requests; adds all or none. Destinations must not overlap unless equal. */
int ckptfs_load_add(struct ckptfs_load *load, const struct ckptfs_request *requests, size_t count,
		    struct ckptfs_error *err);
/*
 * A load first waits for all work queued on each device that it writes to. After this call it
 * waits only for `stream`, a CUstream or cudaStream_t, on the device with that ordinal. CUDA cannot
 * wait for a whole device while a thread captures a graph, so such a program names a stream, and
 * not the per-thread one.
 */
int ckptfs_load_after_stream(struct ckptfs_load *load, int device, void *stream,
			     struct ckptfs_error *err);

/* What loads have left in their destinations. Loads may share it; free them first. */
struct ckptfs_marks;

int ckptfs_marks_new(struct ckptfs_marks **out, struct ckptfs_error *err);
void ckptfs_marks_free(struct ckptfs_marks *marks);
/* A load from a pack then ends by noting a fingerprint of each destination in `marks`. */
int ckptfs_load_mark(struct ckptfs_load *load, struct ckptfs_marks *marks,
		     struct ckptfs_error *err);
/*
 * Likewise, and it goes on from the marks: a destination that still holds what the same request
 * gave from one of a delta's bases gets only the changes in between. Any other is loaded in full.
 * Everything is read and checked before the first write, so damage leaves the destinations alone.
 */
int ckptfs_load_since(struct ckptfs_load *load, struct ckptfs_marks *marks,
		      struct ckptfs_error *err);

/*
 * More loads follow, so a mount's daemon keeps its GPU context for a few seconds after this. An
 * upload in this process also leaves some cores to the program, which prepares them.
 */
void ckptfs_load_expect_more(struct ckptfs_load *load);
/* Starts the load in the background. One that has been waited for can be started again. */
int ckptfs_load_start(struct ckptfs_load *load, struct ckptfs_error *err);
/*
 * Waits for a started load. Whatever the result, nothing writes to the destinations afterwards;
 * after a failure their contents are undefined. `progress` may be NULL.
 */
int ckptfs_load_wait(struct ckptfs_load *load, ckptfs_progress_fn progress, void *arg,
		     struct ckptfs_error *err);
/* Starts and waits. */
int ckptfs_load_run(struct ckptfs_load *load, struct ckptfs_error *err);
/* Asks a started load to stop, and returns at once. Safe in a signal handler. */
void ckptfs_load_cancel(struct ckptfs_load *load);
/* Describes the run last waited for. */
const struct ckptfs_load_report *ckptfs_load_report(const struct ckptfs_load *load);
/* Cancels and waits first, if the load is running. */
void ckptfs_load_free(struct ckptfs_load *load);

/* ---- Writing packs ---- */

#define CKPTFS_WRITE_COMPRESS 1U
/*
 * For steps that stand on one another, written with ckptfs_writer_start(). Each is compressed, and
 * the staging keeps a copy of it, of up to its limit, for the next to compare with. A step whose
 * base cannot be opened is written in full.
 */
#define CKPTFS_WRITE_SERIES 2U

/* One chunk of a tensor. Chunks with the same `data`, dtype and size are stored once. */
struct ckptfs_source {
	const char *name;
	size_t name_len;
	enum ckptfs_dtype dtype;
	int ndim;
	const int64_t *shape;	     /* of the global tensor */
	const int64_t *start, *size; /* of this chunk; both NULL for the whole tensor */
	const void *data;	     /* row-major without gaps; read once writing begins */
	enum ckptfs_memory memory;
};

struct ckptfs_writer;

/* `options` may be NULL; only the engine's settings and `assets` apply. */
int ckptfs_writer_new(const char *path, unsigned flags, const struct ckptfs_options *options,
		      struct ckptfs_writer **out, struct ckptfs_error *err);
/* An id for a save that begins now, higher than that of any earlier one in `folder`. */
int ckptfs_new_save_id(const char *folder, uint64_t *save_id, struct ckptfs_error *err);
/* One rank's pack in `folder`. No reader sees it before ckptfs_commit() with the same id. */
int ckptfs_writer_new_part(const char *folder, uint64_t save_id, uint32_t part, unsigned flags,
			   const struct ckptfs_options *options, struct ckptfs_writer **out,
			   struct ckptfs_error *err);
/*
 * Before any tensor is added: makes the pack a delta, which is compressed and stores only what
 * differs from the checkpoint at `path`. The parts of a save must all have the same base, or none.
 */
int ckptfs_writer_set_base(struct ckptfs_writer *writer, const char *path,
			   struct ckptfs_error *err);
int ckptfs_writer_add_tensor(struct ckptfs_writer *writer, const struct ckptfs_source *source,
			     struct ckptfs_error *err);
/* Copies a value's text, its bytes as torch.save wrote them, or both. */
int ckptfs_writer_add_value(struct ckptfs_writer *writer, const char *name, size_t name_len,
			    const char *text, const void *blob, size_t blob_len,
			    struct ckptfs_error *err);
/* As ckptfs_load_after_stream(), for the devices that hold sources. */
int ckptfs_writer_after_stream(struct ckptfs_writer *writer, int device, void *stream,
			       struct ckptfs_error *err);

/*
 * Host memory for snapshots, in which floats lie coded. It grows up to `limit` bytes, but leaves an
 * eighth of the machine's memory free, and is used again by later writers. It also keeps threads,
 * by the engine's settings in `options`, and 32 MiB on each GPU. Free its writers first.
 */
struct ckptfs_staging;

int ckptfs_staging_new(uint64_t limit, const struct ckptfs_options *options,
		       struct ckptfs_staging **out, struct ckptfs_error *err);
uint64_t ckptfs_staging_size(struct ckptfs_staging *staging);
void ckptfs_staging_free(struct ckptfs_staging *staging);

/* Adds a chunk that is copied after all others, since it will stay as it is for longer. */
int ckptfs_writer_add_steady(struct ckptfs_writer *writer, const struct ckptfs_source *source,
			     struct ckptfs_error *err);
/*
 * Optional: waits for the work queued on each source's device, and returns while threads copy the
 * sources into `staging` and write them. What finds no room there is read when the output takes it.
 */
int ckptfs_writer_start(struct ckptfs_writer *writer, struct ckptfs_staging *staging,
			struct ckptfs_error *err);

#define CKPTFS_WAIT_UNSTEADY 1U /* not for the steady sources */

/*
 * Waits until a started writer no longer reads its sources, so that they may change. That is also
 * so after a failure, which ckptfs_writer_finish() reports. `progress` can cancel only the wait.
 * Any thread may call this until the writer is freed.
 */
int ckptfs_writer_wait_copied(struct ckptfs_writer *writer, unsigned flags,
			      ckptfs_progress_fn progress, void *arg, struct ckptfs_error *err);
/*
 * Waits for the work queued on each source's device, then writes, syncs and names the pack; for a
 * started writer, it waits until that is done. After a failure the name holds what it held before
 * or, if only the folder's sync failed, the new pack.
 */
int ckptfs_writer_finish(struct ckptfs_writer *writer, ckptfs_progress_fn progress, void *arg,
			 struct ckptfs_error *err);
/* Cancels a started writer, and waits for it. */
void ckptfs_writer_free(struct ckptfs_writer *writer);
/*
 * Makes parts 0 to `parts` - 1 of a save the folder's checkpoint, then deletes the one that it
 * replaces and the parts of lower ids. -EEXIST if a later ckptfs_new_save_id() is committed.
 */
int ckptfs_commit(const char *folder, uint64_t save_id, uint32_t parts, struct ckptfs_error *err);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
