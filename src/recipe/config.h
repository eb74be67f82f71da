/* What a recipe needs of a model's config.json. */
#pragma once

#include "catalog/catalog.h"
#include "recipe/models.h"

#define MAX_LAYERS 4096

struct model_config {
	const struct architecture *architecture;
	int64_t sizes[SIZE_COUNT];
	unsigned features; /* without those that differ among layers */
	bool is_quantized, needs_head;
	double rope_theta;
	bool has_experts[MAX_LAYERS];
};

/* -ENOTSUP if there is none, or if it is of a model that no table describes. */
int model_config_read(const struct catalog *catalog, struct model_config *config,
		      struct ckptfs_error *err);
