/* Makes a Hugging Face model's weights of a trainer's tensors, by the tables. */
#pragma once

#include "recipe/trainers.h"

bool trainer_wrote(const struct trainer *trainer, const struct tensor_list *tensors);

/* Replaces the list's tensors, or says what is missing, misshapen or left over. */
int weights_derive(struct catalog *catalog, const struct trainer *trainer,
		   struct tensor_list *tensors, struct ckptfs_error *err);

/*
 * For tensors that have Hugging Face's names already. If the tables describe the config's model,
 * -ENOTSUP unless its weights are there, in their shapes.
 */
int weights_check(struct catalog *catalog, const struct tensor_list *tensors, bool may_lack,
		  struct ckptfs_error *err);
