/*
 * What a checkpoint holds and where, whatever its format. A reader builds it (catalog/build.h).
 * Once sealed it is immutable, except that a chunk's layout may be filled in later, atomically.
 */
#pragma once

#include <stdatomic.h>

#include "base/arena.h"
#include "base/box.h"
#include "base/buf.h"
#include "base/convert.h"
#include "base/options.h"
#include "base/table.h"
#include "store/store.h"

/* Cell i of a chunk lies in `store` at offset + sum(i[d] * strides[d]), with no alignment. */
struct layout {
	const struct store *store;
	uint64_t offset;
	unsigned fixups;   /* a set of enum fixup */
	int64_t strides[]; /* in bytes; never negative, but possibly zero or overlapping */
};

/* The range of a file that a chunk was saved as. */
struct item {
	const struct store *store; /* the file's plain store, for a chunk that must be located */
	uint64_t offset, length;
	uint32_t kind; /* the format's own */
};

struct chunk {
	const int64_t *start, *size;
	struct item item;
	/* NULL until located. Published with release ordering, once. */
	_Atomic(struct layout *) layout;
	const char *origin;	       /* the name of the file that holds it, for people */
	const struct derivation *from; /* if it is cut from another chunk: see catalog/derive.h */
};

struct tensor {
	const char *name; /* ends in a NUL, and may hold others */
	size_t name_len;
	const char *stored_name; /* before any option */
	size_t stored_name_len;
	const char *nesting;	  /* see catalog/nesting.h; NULL if unknown */
	enum ckptfs_dtype dtype;  /* as shown, after the dtype option */
	enum ckptfs_dtype stored; /* as in the files */
	int ndim;
	const int64_t *shape;
	/* Disjoint, not empty, and sorted by start. Stored chunks without data are dropped. */
	ARRAY(struct chunk) chunks;
	size_t replica_count; /* chunks that repeat another's box; they lie past the array's end */
	bool has_holes;	      /* some element lies in no chunk */
	bool sealed;
	bool is_cut;		      /* from the tensor of its stored name, by a recipe */
	size_t index;		      /* in catalog.tensors */
	size_t stored_index;	      /* the same before select and exclude */
	const struct tensor *tied_to; /* the first tensor with the same stored bytes, or itself */
	struct chunk_index *chunk_index;
};

struct tensor_list {
	struct tensor **items;
	size_t count, capacity;
};

static inline void tensor_list_free(struct tensor_list *list)
{
	free(list->items);
}

/* Bytes that are no tensor: at most one of the two sources is set. */
struct bytes {
	const char *literal;	     /* in memory, of `size` bytes */
	const struct tensor *stored; /* in a store, as a nameless U8 vector of `size` bytes */
	uint64_t size;
};

static inline bool bytes_exist(const struct bytes *bytes)
{
	return bytes->literal || bytes->stored;
}

/* Which of its forms gives a value back. Packs store these numbers. */
enum value_kind {
	VALUE_UNSTATED,	 /* the blob, if there is one; its writer did not say what the text is */
	VALUE_JSON,	 /* the text, read as JSON */
	VALUE_PICKLED,	 /* the blob, which may name any class or function */
	VALUE_PLAIN,	 /* the blob, which this library has made of builtins, within its limits */
	VALUE_DESCRIBED, /* neither: there is no blob, and the text only describes it */
};

/* An entry that is not a tensor. Without `text`, it is rendered from `blob` when asked for. */
struct value {
	const char *name;
	size_t name_len;
	size_t index;
	const char *nesting; /* as a tensor's */
	enum value_kind kind;
	struct bytes text, blob;
};

/* A model's config, tokenizer, template or code. */
struct asset {
	const char *name; /* a path in the model's folder, without "." and ".." */
	struct bytes bytes;
	const struct file *file; /* that it came from, or NULL */
};

#define MAX_ASSET_NAME 1024

/* The asset that holds a safetensors header's `__metadata__`, as a JSON object of strings. */
#define METADATA_ASSET CKPTFS_METADATA_ASSET

struct catalog_file {
	struct file file;
	struct store store; /* plain */
	enum file_role {
		FILE_DATA,     /* holds tensors that another file describes */
		FILE_METADATA, /* describes them, or is the whole checkpoint */
		FILE_ASSET,
		FILE_BASE, /* belongs to a checkpoint that this delta stands on */
	} role;
};

/* Lets the daemon veto each file: before it is opened, with no `file`, and after. */
struct file_guard {
	int (*check)(void *arg, const char *path, const struct file *file,
		     struct ckptfs_error *err);
	/* Likewise a checkpoint that a file names, before anything asks whether it exists. */
	int (*enter)(void *arg, const char *path, struct ckptfs_error *err);
	void *arg;
};

/* How many bytes at each end of an item are fetched, in batches, before it is located. */
#define LOCATE_PREFETCH ((uint64_t)1024)

struct catalog {
	const char *path;   /* absolute */
	const char *format; /* the name of what its files are, even if it is read through a mount */
	const struct format *reader; /* the row that opened it; NULL if none did */
	/* The same for the same files, unchanged; never 0, and below 2^53 so that JSON holds it. */
	uint64_t generation;
	const char *recipe; /* the one that made its tensors, or NULL */
	struct tensor_list tensors;
	ARRAY(struct value *) values;
	ARRAY(struct asset *) assets;
	struct string_list asset_folders; /* the paths that were searched for them */
	struct string_list asset_notes;	  /* what that search could not take, for people */
	ARRAY(struct catalog_file *) files;
	uint64_t file_bytes; /* their total size */
	/*
	 * The `_metadata` of state dicts, which tells a module what version of it was saved. For
	 * each module: the prefix of its entries' names, a NUL, the text of a value, and a NUL.
	 */
	struct buf versions;

	/*
	 * Finds the layout of a chunk that has none yet and gives it to chunk_place(). `item` reads
	 * the chunk's item. Many threads call this at once, sometimes for the same chunk.
	 */
	int (*locate)(const struct catalog *catalog, const struct tensor *tensor,
		      struct chunk *chunk, const struct source *item, struct ckptfs_error *err);
	void *state; /* the reader's */
	void (*free_state)(void *state);

	/* Set when `path` is a directory of a ckptfs mount: the generation that it showed. */
	uint64_t mount_generation;

	/* A read into host memory fails if the dtype option would make a finite value infinite. */
	bool refuses_overflow;

	struct file_guard guard;
	struct arena arena;
	ARRAY(struct tensor *) owned; /* every tensor made, shown or not */
	struct table tensor_names, value_names, asset_names, file_paths, nestings;
	struct table stored_value_names; /* of all values, once the options have changed those */
};

void catalog_free(struct catalog *catalog);
DEFINE_CLEANUP(struct catalog, catalog_free)

/* NULL when there is none. */
struct tensor *catalog_tensor(const struct catalog *catalog, const char *name, size_t len);
struct value *catalog_value(const struct catalog *catalog, const char *name, size_t len);
/* By its name before the options, even if they leave it out. */
struct value *catalog_stored_value(const struct catalog *catalog, const char *name);
struct asset *catalog_asset(const struct catalog *catalog, const char *name);

/* For one who is about to enter all tensors and values again, under the names that options give. */
void catalog_forget_names(struct catalog *catalog);

/* An entry that ranks saved differently is listed for each, as NAME@rankN. */
#define RANK_MARK "@rank"

/* The length of NAME in such a name; `len` for any other. */
size_t shared_name_len(const char *name, size_t len);

/* -ESTALE if any of the checkpoint's files has changed or gone. */
int catalog_check(const struct catalog *catalog, struct ckptfs_error *err);

static inline uint64_t tensor_bytes(const struct tensor *tensor)
{
	return dtype_bytes(tensor->dtype, box_volume(tensor->ndim, tensor->shape));
}

/* An extent of dimension `d`, in cells rather than values. */
static inline int64_t cells_along(enum ckptfs_dtype dtype, int ndim, int d, int64_t values)
{
	return d == ndim - 1 ? values / dtypes[dtype].cell_values : values;
}

/* An F4 or F6 tensor whose rows do not fill whole bytes. It is stored and read only as a whole. */
static inline bool tensor_is_ragged(const struct tensor *tensor)
{
	return tensor->ndim && tensor->shape[tensor->ndim - 1] % dtypes[tensor->stored].cell_values;
}

/* Row-major strides without gaps, in bytes. */
void dense_strides(enum ckptfs_dtype dtype, int ndim, const int64_t *size, int64_t *strides);
/* The bytes from a box's first cell to the end of its last; -ERANGE if negative or too many. */
int strides_reach(enum ckptfs_dtype dtype, int ndim, const int64_t *size, const int64_t *strides,
		  uint64_t *reach);

/* Records "PATH: tensor 'NAME': cause" and yields -code. */
#define tensor_error(err, code, path, tensor, format, ...) \
	error_set(err, code, "%s: tensor '%s': " format, path, (tensor)->name, ##__VA_ARGS__)
