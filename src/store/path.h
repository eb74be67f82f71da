/* Paths and folders. A path is a local one, or a URL that a back end's scheme begins. */
#pragma once

#include "base/options.h"
#include "store/store.h"

bool path_is_url(const char *path);

/* A new string; NULL when out of memory. Nothing in `name` can be taken for URL syntax. */
char *path_join(const char *folder, const char *name);
/* Appends path_join()'s result. */
int path_join_to(struct string_list *paths, const char *folder, const char *name,
		 struct ckptfs_error *err);
/* Cuts an absolute path down to its folder. False, and unchanged, at the top. */
bool path_to_parent(char *path);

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

/* Given a file's first bytes, the range that its parser will need next; it may be empty. */
typedef struct span next_range_fn(const uint8_t *head, size_t len, uint64_t file_size);
/*
 * Says that these files of a folder will be parsed next, so that a server is asked for all their
 * first bytes at once. `next` may be NULL. Failures are left for the parsers to find.
 */
void path_expect(const char *folder, const struct string_list *names, next_range_fn *next);

/*
 * What a server has said of folders and versions holds for a second. Within the scope of
 * ONE_LOOK, it holds if it was said since the scope began, so nothing is old or asked twice.
 */
#define ONE_LOOK CLEANUP(look_end) __attribute__((unused)) uint64_t look_ = look_begin()
uint64_t look_begin(void);
void look_end(const uint64_t *outer);
/* The time (now_ns) since which answers hold for this thread. */
uint64_t look_horizon(void);
/* For after this process has written to a server: no earlier answer holds. */
void look_afresh(void);
