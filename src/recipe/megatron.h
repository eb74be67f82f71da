/* The arguments that Megatron saves, some of which change what its weights mean. */
#pragma once

#include "recipe/config.h"

/* A trainer's `interleaves`. Also refuses arguments that disagree with the config. */
int megatron_interleaves(const struct value *common, const struct model_config *config,
			 struct ckptfs_error *err);
