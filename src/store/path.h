/*
 * Paths and folders. A path is a local one, or a URL that a back end's scheme begins. A mistyped
 * URL counts as a URL, which every call refuses without repeating it.
 */
#pragma once

#include "store/file.h"
#include "store/look.h"

const struct backend *backend_of(const char *path);
bool path_is_url(const char *path);

/* A new string; NULL when out of memory. Nothing in `name` can be taken for URL syntax. */
char *path_join(const char *folder, const char *name);
/* Appends path_join()'s result. */
int path_join_to(struct string_list *paths, const char *folder, const char *name,
		 struct ckptfs_error *err);
/* Cuts an absolute path down to its folder. False, and unchanged, at the top. */
bool path_to_parent(char *path);
/* What follows the folder and its slash in a path, by their text; NULL if it is not under it. */
const char *path_below(const char *path, const char *folder);

/*
 * A new string with a URL's one spelling, and without its password or query. Those are kept in the
 * process, for that URL and those under it. Asks no server, and leaves a local path as it is.
 */
int path_clean(const char *path, char **out, struct ckptfs_error *err);
/*
 * The same, and it names the same files from any folder and whichever way a branch moves. A file's
 * own link is left alone: in a hub cache its name and its assets are beside the link.
 */
int path_absolute(const char *path, char **out, struct ckptfs_error *err);

/* As stat(2). A URL's inode and times change with its version, or with what its folder holds. */
int path_stat(const char *path, struct stat *status, struct ckptfs_error *err);
bool path_exists(const char *path);
bool path_is_folder(const char *path);
bool path_is_link(const char *path);
/* Appends a folder's names, in no order. With a `limit`, 1 if it may have stopped there. */
int path_list(const char *path, size_t limit, struct string_list *names, struct ckptfs_error *err);

/* -EROFS for a kind of URL that can only be read. Asks no server. */
int path_check_writable(const char *path, struct ckptfs_error *err);
/*
 * Deletes files of a folder, in a bucket side by side. One that is absent is no failure, and a
 * failure does not spare the others. A bucket's folder goes with its last file.
 */
int path_remove(const char *folder, const struct string_list *names, struct ckptfs_error *err);

/*
 * Says that these files of a folder will be parsed next, so that a server is asked for all their
 * first bytes at once. `next` may be NULL. Failures are left for the parsers to find.
 */
void path_expect(const char *folder, const struct string_list *names, next_range_fn *next);

/* ---- Files, by their paths ---- */

/* Finds the version of a regular file, and leaves it open in `io`. `file` borrows `path`. */
int file_find(struct file *file, const char *path, struct io *io, struct ckptfs_error *err);
/* -ESTALE unless it is still what has its path. */
int file_check_path(const struct file *file, struct ckptfs_error *err);
/* Names its path and version alike on all machines that can see it, which `id` does not. */
uint64_t file_stamp(const struct file *file);
/* mount_identify() for a folder. A URL is in no mount. */
int mount_identify_folder(const char *path, struct ckptfs_ioc_version *version);
