/* Which of a folder's safetensors files make up its checkpoint. */
#pragma once

#include "format/folder.h"

int safetensors_probe_folder(const struct listing *folder, struct string_list *members,
			     struct ckptfs_error *err);

/* -EINPROGRESS if the members are numbered, as in model-00002-of-00005, and one is absent. */
int safetensors_check_numbers(const char *folder, const struct string_list *members,
			      struct ckptfs_error *err);

/* Whether DCP wrote the file for one rank, so that it holds only parts of tensors. */
bool safetensors_is_rank_shard(const char *name);
