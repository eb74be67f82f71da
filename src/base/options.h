/* The options that are the same as flags, mount options and keyword arguments. */
#pragma once

#include "base/error.h"

enum io_mode { IO_AUTO, IO_DIRECT, IO_BUFFERED, IO_GDS };

/* Zero stands for the default of each. */
struct engine_settings {
	enum io_mode io;
	uint32_t request_size; /* the largest to storage: the option `block_size` */
	uint32_t queue_depth;  /* requests that one thread keeps in flight */
	uint32_t threads;
	bool cache_given;
	uint64_t cache;
	uint64_t cache_dir_size;
	char cache_dir[PATH_MAX]; /* absolute, or empty */
};

struct string_list {
	char **items;
	size_t count, capacity;
};

/* Appends a copy; 0 or -ENOMEM. */
int string_list_add(struct string_list *list, const char *text);
void string_list_free(struct string_list *list);

struct ckptfs_options {
	struct string_list select, exclude, strip, rename, keep;
	char *recipe; /* NULL unless it is given */
	enum ckptfs_dtype dtype;
	char *assets; /* an absolute path, a URL as it was given, or NULL */
	struct engine_settings engine;
	/* No key sets these. */
	bool defers_base;  /* a delta's base is opened only once it is read */
	bool only_tensors; /* it is opened as a base, whose other contents do not matter */
};

DEFINE_CLEANUP(struct ckptfs_options, ckptfs_options_free)

struct option_spec {
	const char *key, *operand, *help;
	bool is_engine_setting;
	int (*set)(struct ckptfs_options *options, const char *value, struct ckptfs_error *err);
};

/* Ends with a NULL key. */
extern const struct option_spec option_specs[];
extern const char *const io_mode_names[];

/* A whole number from `min` to `max`. `what` names it in the error. */
int parse_number(const char *what, const char *text, uint64_t min, uint64_t max, uint64_t *out,
		 struct ckptfs_error *err);
/* The same for a size: 4096, 512K, 1.5G, 4MiB (powers of 1024) or 2GB (of 1000). */
int parse_size(const char *what, const char *text, uint64_t min, uint64_t max, uint64_t *out,
	       struct ckptfs_error *err);

/* Whether a GLOB option matches a name. `*` crosses dots and slashes. */
bool glob_matches(const char *glob, const char *name);
