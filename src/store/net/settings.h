/* What users keep in their environment, and in small files of their home. */
#pragma once

#include "base/error.h"

/* An environment variable; NULL if it is unset or empty. */
const char *setting(const char *name);
bool setting_is_on(const char *name);
/* Appends a path, in which a leading "~" stands for the user's home. */
void add_expanded(struct buf *out, const char *path);
/* Appends a small file's text, without white space at its end. The path is expanded. */
int read_setting_file(const char *path, struct buf *out, struct ckptfs_error *err);
