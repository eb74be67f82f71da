/* What a file or folder is, if it is no checkpoint that ckptfs reads, so that a refusal can say. */
#pragma once

#include "format/folder.h"

/* Such as "a GGUF file"; NULL if these leading bytes are nothing familiar. */
const char *foreign_file_kind(const uint8_t *head, size_t len);
const char *foreign_folder_kind(const struct listing *folder);

/* How many of a file's leading bytes decide what it is. */
#define HEAD_SIZE 512

/* What lies in place of weights, such as "a git-lfs pointer"; NULL if it is nothing familiar. */
const char *stand_in_kind(const uint8_t *head, size_t len);
/* Refuses a source that holds such a thing. */
int refuse_stand_in(const struct source *source, const char *expected, struct ckptfs_error *err);
/* Refuses a source that is no `expected`, saying what it is instead if that can be told. */
int refuse_content(const struct source *source, const char *expected, struct ckptfs_error *err);
