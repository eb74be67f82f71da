/* A model's config.json names the dtype to which its loaders cast the weights. */
#pragma once

#include "catalog/build.h"

/* Makes that dtype the one of the dtype option, if `options` has one. */
int config_follow_dtype(struct catalog *catalog, const struct ckptfs_options *options,
			struct ckptfs_error *err);
