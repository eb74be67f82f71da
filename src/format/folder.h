/* Folders, and the names of the files in them. */
#pragma once

#include "catalog/build.h"

/* What a folder holds, sorted by name. */
struct listing {
	const char *path;
	struct string_list names;
	size_t limit;	 /* if set, listing_read() stops after this many names */
	bool is_partial; /* it did stop */
};

/* Whether a name is that of a file or folder that ckptfs is still writing. No listing has these. */
static inline bool format_is_temporary(const char *name)
{
	return !strncmp(name, ".ckptfs-tmp-", strlen(".ckptfs-tmp-"));
}

int listing_read(struct listing *folder, const char *path, struct ckptfs_error *err);
void listing_free(struct listing *folder);
bool listing_has(const struct listing *folder, const char *name);

/* The list's own spelling of a name, which may differ in case; NULL if it has none. */
const char *names_find(const struct string_list *names, const char *name);
int names_add(struct string_list *names, const char *name, struct ckptfs_error *err);

/* Puts step9 before step10. */
void names_sort(struct string_list *names);

/* Ignores case. */
bool has_suffix(const char *name, const char *suffix);

/* A name that the checkpoint supplies must stay in its folder. */
int folder_check_name(const struct catalog *catalog, const char *name, struct ckptfs_error *err);
/* catalog_add_file() for such a name. */
int folder_add_file(struct catalog *catalog, const char *name, enum file_role role,
		    struct catalog_file **out, struct io *io, struct ckptfs_error *err);
