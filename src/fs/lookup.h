/* Names and attributes: joins the source's tree and each checkpoint's files into one directory. */
#pragma once

#include "fs/fs.h"

/* Like directory_find(), these give -ENOENT with no message. */

/* Fills in a reply that holds a reference to the node. */
int lookup_name(struct fs *fs, struct node *parent, const char *name, struct fuse_entry_param *out,
		struct ckptfs_error *err);
/* The present facts of a node. -ESTALE for a place that is gone or has been replaced. */
int lookup_facts(struct fs *fs, const struct node *node, struct facts *out,
		 struct ckptfs_error *err);
/* Its path below the mount point, into a buffer of PATH_MAX bytes; false if that is too short. */
bool lookup_path(const struct node *node, char *path);
struct stat lookup_stat(uint64_t inode, const struct facts *facts);
/* For how many seconds the kernel may trust a node's attributes. */
double lookup_attr_timeout(const struct fs *fs, const struct node *node);

/* The snapshot that a fresh open of the node gets; -ESTALE if the node is of an older one. */
int lookup_current(struct fs *fs, const struct node *node, struct snapshot **out,
		   struct ckptfs_error *err);

/* Notes the names in a place's folder, for lookup_listed(). */
int lookup_children(struct handle *handle, struct ckptfs_error *err);
/*
 * 1 with the entry at a position of an open directory, or 0 past the end. `out->ino` is 0 where a
 * full answer would take work that a listing should not do.
 */
int lookup_listed(struct fs *fs, struct handle *handle, size_t position, struct entry_name *name,
		  struct fuse_entry_param *out, struct ckptfs_error *err);
