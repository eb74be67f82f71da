/* What a command was given. */
#pragma once

#include "base/options.h"

struct given_flag {
	const char *name, *value;
};

struct args {
	char **operands;
	int count;
	bool ends_in_slash; /* the last operand did, before a URL was given its one spelling */
	struct ckptfs_options *options;
	/* The command's own flags, in the order given. One without an operand has the value "". */
	ARRAY(struct given_flag) flags;
};

/* The last value given for a flag, or NULL. */
const char *args_flag(const struct args *args, const char *name);
/* Each value in turn, and then NULL. `*at` starts at 0. */
const char *args_next(const struct args *args, const char *name, size_t *at);

#define DEVICE_CPU (-1)

/* "cpu", "cuda" or "cuda:N", as DEVICE_CPU or an ordinal. */
int parse_device(const char *text, int *ordinal, struct ckptfs_error *err);
