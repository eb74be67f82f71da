/* The file names of a checkpoint's tensors and values, which may be called anything. */
#pragma once

#include <limits.h>

#include "catalog/catalog.h"

struct entry_name {
	char text[NAME_MAX + 1];
};

/* These leave room for ".npy". */
struct entry_name tensor_file_name(const struct tensor *tensor);
struct entry_name value_file_name(const struct value *value);
/* The reverse, in constant time; NULL unless the name is exactly one that those give. */
const struct tensor *tensor_by_file_name(const struct catalog *catalog, const char *name);
const struct value *value_by_file_name(const struct catalog *catalog, const char *name);
