/* The names that transformers, sentence-transformers, diffusers and PEFT give a model's files. */
#pragma once

#include "format/folder.h"

#define CONFIG_NAME "config.json"
#define ADAPTER_CONFIG_NAME "adapter_config.json"

/* Each list ends with NULL. */
extern const char *const model_files[];
/* Those of them that every saved model, adapter or tokenizer has one of. */
extern const char *const model_signs[];
/* Where a processor keeps its second tokenizer. */
extern const char *const tokenizer_folders[];
/* In the order in which their loaders try them. */
extern const char *const model_weights[], *const adapter_weights[], *const module_weights[];

/* The files of a subfolder that match a glob. */
extern const struct name_set {
	const char *folder, *glob;
} model_file_sets[];

bool is_config_name(const char *name);
bool listing_has_config(const struct listing *folder);
