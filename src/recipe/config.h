/* What a recipe needs of a model's config.json. */
#pragma once

#include "catalog/catalog.h"
#include "recipe/models.h"

#define MAX_LAYERS 4096

#define WORD_SIZE 32 /* a longer one is cut short */

/* What changes the model's results and leaves no trace in its weights' shapes. */
struct model_settings {
	double norm_epsilon, rope_theta;
	char activation[WORD_SIZE], rope_type[WORD_SIZE];
	double rope_factor, rope_low_factor, rope_high_factor, rope_original_length;
	double experts_per_token;
	bool normalizes_routing; /* the weights of a token's experts add up to 1 */
};

struct model_config {
	const struct architecture *architecture;
	int64_t sizes[SIZE_COUNT];
	unsigned features; /* without those that differ among layers */
	bool is_quantized, needs_head;
	struct model_settings settings;
	bool has_experts[MAX_LAYERS];
};

/* -ENOTSUP if there is none, or if it is of a model that no table describes. */
int model_config_read(const struct catalog *catalog, struct model_config *config,
		      struct ckptfs_error *err);
