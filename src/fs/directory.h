/* The files and folders that a checkpoint's directory shows. */
#pragma once

#include "fs/snapshot.h"
#include "view/names.h"

enum kind {
	KIND_PLACE, /* a folder of the tree, or a checkpoint's own directory; it has a site */
	KIND_TENSORS,
	KIND_CHUNKS,
	KIND_VALUES,
	KIND_BLOBS,
	KIND_NPYS,
	KIND_STATS,
	KIND_MODEL, /* safetensors/, or a folder in it */
	KIND_BOXES, /* chunks/FQN, the last kind of folder */
	KIND_SUMMARY,
	KIND_MANIFEST,
	KIND_DATA, /* the file that the library reads */
	KIND_ERROR,
	KIND_MODEL_ERROR,
	KIND_MODEL_FILE,
	KIND_TENSOR,
	KIND_BOX,
	KIND_VALUE,
	KIND_BLOB,
	KIND_NPY,
	KIND_STAT,
};

struct entry {
	enum kind kind;
	size_t index; /* of its tensor, value or model file; of a KIND_MODEL, as view_file.parent */
};

static inline bool kind_is_folder(enum kind kind)
{
	return kind <= KIND_BOXES;
}

/* Whether some checkpoint's directory may have an entry of this name, `len` bytes long. */
bool directory_reserves(const char *name, size_t len);
/* -ENOENT, with no message, if there is none. */
int directory_find(struct snapshot *snapshot, struct entry folder, const char *name,
		   struct entry *out, struct ckptfs_error *err);
/* 1 with the name at a position, which directory_find() may still turn down; 0 past the end. */
int directory_name(struct snapshot *snapshot, struct entry folder, size_t position,
		   struct entry_name *name, struct ckptfs_error *err);

/* A file's view, which is either the snapshot's or made for the occasion. */
struct content {
	const struct view *view;
	struct view *owned;
};

/* Of any file but a KIND_STAT. It reads no tensor. */
int directory_content(struct snapshot *snapshot, struct engine *engine, struct entry file,
		      const char *name, struct content *out, struct ckptfs_error *err);
void content_free(struct content *content);
/* The text of a KIND_STAT, which takes reading its whole tensor. */
int directory_stats(const struct snapshot *snapshot, struct engine *engine, struct entry file,
		    struct progress *progress, struct view **out, struct ckptfs_error *err);

/* The box behind a KIND_TENSOR or KIND_BOX. */
int directory_box(const struct snapshot *snapshot, struct entry file, const char *name,
		  struct box *box, struct ckptfs_error *err);
