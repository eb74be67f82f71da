/* Trainers that keep a model's own names, and only put something before them. */
#pragma once

#include "base/options.h"
#include "catalog/catalog.h"

struct wrapper {
	const char *name, *prefix;
	bool is_also_a_name;  /* models have such tensors too, so only a key of its own shows it */
	bool holds_attribute; /* what it wraps is a module of the user's, which holds the model */
	const char *signs[2]; /* values, any of which shows that this trainer saved it */
};

/* Ends with a NULL name. */
extern const struct wrapper wrappers[];

/* Whether the checkpoint names the trainer, by its format or by one of its values. */
bool wrapper_is_named(const struct wrapper *wrapper, const struct catalog *catalog);
/* Whether the model is what lies under the prefix: that is a key of its own, or on every name. */
bool wrapper_applies(const struct wrapper *wrapper, const struct tensor_list *tensors);
/* Leaves in the list what is under the prefix, without it. */
int wrapper_remove(struct catalog *catalog, const struct wrapper *wrapper,
		   struct tensor_list *tensors, struct ckptfs_error *err);
