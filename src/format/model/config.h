/* A model's config.json, which tells its loaders the weights' file and dtype. */
#pragma once

#include "base/buf.h"
#include "catalog/build.h"

/* Names the weights' file or index in place of the usual ones. */
#define WEIGHTS_KEY "transformers_weights"

/* These read a little without an engine. `name` is for a message. */
int bytes_read(const struct bytes *bytes, const char *name, struct buf *out,
	       struct ckptfs_error *err);
int asset_read(const struct asset *asset, struct buf *out, struct ckptfs_error *err);

bool catalog_has_config(const struct catalog *catalog);

/* The string under an outermost key, or NULL. It lies in `text`, which this uses up. */
const char *config_take_string(struct buf *text, const char *key);

/* Makes the config's dtype the one of the dtype option, if `options` has one. */
int config_follow_dtype(struct catalog *catalog, const struct ckptfs_options *options,
			struct ckptfs_error *err);
/* The config's text for a folder whose weights have the usual names. */
int config_for_usual_weights(const struct asset *config, struct buf *out, struct ckptfs_error *err);
