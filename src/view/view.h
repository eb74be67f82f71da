/* A view describes a virtual file as literal bytes and tensor boxes. Immutable once built. */
#pragma once

#include "engine/transfer.h"
#include "format/mount.h"

struct view;

uint64_t view_size(const struct view *view);
void view_free(struct view *view);
DEFINE_CLEANUP(struct view, view_free)

/* The catalog must outlive its views. None of these reads tensor data. */
int view_summary(struct engine *engine, const struct catalog *catalog, struct view **out,
		 struct ckptfs_error *err);
int view_manifest(const struct catalog *catalog, struct view **out, struct ckptfs_error *err);
/* tensors/FQN if `box` is NULL, else chunks/FQN/BOX. */
int view_box(const struct catalog *catalog, const struct tensor *tensor, const struct box *box,
	     struct view **out, struct ckptfs_error *err);
int view_npy(const struct catalog *catalog, const struct tensor *tensor, struct view **out,
	     struct ckptfs_error *err);
/* A blob or an asset. */
int view_bytes(const struct catalog *catalog, const struct bytes *bytes, struct view **out,
	       struct ckptfs_error *err);
/* values/FQN. This reads the value. */
int view_value(struct engine *engine, const struct catalog *catalog, const struct value *value,
	       struct view **out, struct ckptfs_error *err);
/* 1 if the text that a value's blob gives leaves out a part of it. */
int view_value_omits(struct engine *engine, const struct catalog *catalog,
		     const struct value *value, struct ckptfs_error *err);
/* Takes over the buffer's text. */
int view_text(struct buf *text, struct view **out, struct ckptfs_error *err);

/* The unlisted file through which the library reads a mount: see format/mount.h. */
#define VIEW_DATA_NAME MOUNT_DATA_NAME
int view_data(const struct catalog *catalog, struct view **out, struct ckptfs_error *err);

struct view_file {
	char *name;	   /* its path in the folder */
	struct view *view; /* NULL for a subfolder, which comes before what it holds */
	size_t parent;	   /* 0, or its subfolder's index plus 1 */
};

/* Views with names. Zero is an empty one. */
struct view_folder {
	ARRAY(struct view_file) files;
	struct table subfolders; /* from their names to their indexes plus 1 */
};

/* safetensors/: a Hugging Face model folder. */
int view_safetensors(const struct catalog *catalog, const struct tensor_list *tensors,
		     struct view_folder *folder, struct ckptfs_error *err);
void view_folder_free(struct view_folder *folder);

/* False if a tensor of the view is stored in pieces of its rows. */
bool view_has_whole_rows(const struct view *view);

/* Fills host memory with a range that lies inside the view. */
int view_read(const struct view *view, struct engine *engine, enum keep keep, void *to,
	      uint64_t offset, uint64_t length, struct ckptfs_error *err);
/*
 * The same for one pass from front to back, on an engine that does nothing else. Its cache holds a
 * transposed box from one call to the next, and nothing more.
 */
int view_read_next(const struct view *view, struct engine *engine, void *to, uint64_t offset,
		   uint64_t length, struct ckptfs_error *err);
/* Fills host memory with the whole view. `progress` may be NULL. */
int view_read_whole(const struct view *view, struct engine *engine, void *to,
		    struct progress *progress, struct ckptfs_error *err);
/* Appends the whole view. */
int view_read_all(const struct view *view, struct engine *engine, struct buf *out,
		  struct ckptfs_error *err);
