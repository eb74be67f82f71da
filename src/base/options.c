#include "base/options.h"

#include <ctype.h>
#include <fnmatch.h>

#include "base/dtype.h"
#include "base/rename.h"

const char *const io_mode_names[] = { "auto", "direct", "buffered", "gds", NULL };

int string_list_add(struct string_list *list, const char *text)
{
	char *copy = strdup(text);
	char **item = copy ? ARRAY_PUSH(list) : NULL;

	if (!item) {
		free(copy);
		return -ENOMEM;
	}
	*item = copy;
	return 0;
}

void string_list_free(struct string_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		free(list->items[i]);
	free(list->items);
	*list = (struct string_list){ 0 };
}

bool glob_matches(const char *glob, const char *name)
{
	return !strcmp(glob, name) || !fnmatch(glob, name, 0);
}

int parse_number(const char *what, const char *text, uint64_t min, uint64_t max, uint64_t *out,
		 struct ckptfs_error *err)
{
	char *end;

	errno = 0;
	*out = strtoull(text, &end, 10);
	if (!isdigit((unsigned char)*text) || *end || errno || *out < min || *out > max)
		return error_set(err, EINVAL,
				 "%s: '%s' is not a whole number from %" PRIu64 " to %" PRIu64,
				 what, text, min, max);
	return 0;
}

int parse_size(const char *what, const char *text, uint64_t min, uint64_t max, uint64_t *out,
	       struct ckptfs_error *err)
{
	static const char prefixes[] = "KMGT";
	const char *at = text + strspn(text, "0123456789"), *prefix;
	double value = (double)strtoull(text, NULL, 10), place = 1;
	bool has_digits = at > text;

	/* strtod would follow the program's locale. */
	if (*at == '.')
		while (isdigit((unsigned char)*++at))
			value += (*at - '0') * (place /= 10);
	at += strspn(at, " ");
	prefix = *at ? strchr(prefixes, toupper((unsigned char)*at)) : NULL;
	if (prefix) {
		double base = strcasecmp(++at, "B") ? 1024 : 1000;

		for (const char *p = prefixes; p <= prefix; p++)
			value *= base;
		at += !strcasecmp(at, "iB") || !strcasecmp(at, "i");
	}
	if (!has_digits || (*at && strcasecmp(at, "B") != 0))
		return error_set(err, EINVAL, "%s: '%s' is not a size such as 4096, 512K or 1.5G",
				 what, text);
	if (value < (double)min || value > (double)max || value >= 0x1p63)
		return error_set(err, EINVAL, "%s: %s is not from %" PRIu64 " to %" PRIu64 " bytes",
				 what, text, min, max);
	*out = (uint64_t)value;
	return 0;
}

static int add(struct string_list *list, const char *value, struct ckptfs_error *err)
{
	return string_list_add(list, value) ? error_no_memory(err) : 0;
}

static int set_select(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	return add(&options->select, value, err);
}

static int set_exclude(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	return add(&options->exclude, value, err);
}

static int set_strip(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	return add(&options->strip, value, err);
}

static int set_rename(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	CLEANUP(rename_free) struct rename rename = { 0 };

	TRY(rename_parse(&rename, value, err));
	return add(&options->rename, value, err);
}

static int set_recipe(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	free(options->recipe);
	options->recipe = strdup(value);
	return options->recipe ? 0 : error_no_memory(err);
}

static int set_keep(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	return add(&options->keep, value, err);
}

static int set_dtype(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	enum ckptfs_dtype dtype = ckptfs_dtype_parse(value);

	if (!dtype_is_castable(dtype))
		return error_set(err, EINVAL, "dtype: '%s' is not F64, F32, F16 or BF16", value);
	options->dtype = dtype;
	return 0;
}

static int set_assets(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	char *path = strstr(value, "://") ? NULL : realpath(value, NULL);

	/* It may be a URL, however it is spelt, and no message may repeat one's password. */
	if (!path && (strstr(value, ":/") || (strchr(value, ':') && strchr(value, '@'))))
		path = strdup(value);
	if (!path)
		return error_set(err, errno, "assets: %s: %m", value);
	free(options->assets);
	options->assets = path;
	return 0;
}

static int set_io(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	for (int i = 0; io_mode_names[i]; i++) {
		if (!strcasecmp(value, io_mode_names[i])) {
			options->engine.io = (enum io_mode)i;
			return 0;
		}
	}
	return error_set(err, EINVAL, "io: '%s' is not auto, direct, buffered or gds", value);
}

static int set_block_size(struct ckptfs_options *options, const char *value,
			  struct ckptfs_error *err)
{
	uint64_t size;

	TRY(parse_size("block_size", value, 4 * KIB, 4 * MIB, &size, err));
	if (size % (4 * KIB))
		return error_set(err, EINVAL, "block_size: %s is not a multiple of 4K", value);
	options->engine.request_size = (uint32_t)size;
	return 0;
}

static int set_count(const char *key, const char *value, uint32_t *out, struct ckptfs_error *err)
{
	uint64_t count;

	TRY(parse_number(key, value, 1, 256, &count, err));
	*out = (uint32_t)count;
	return 0;
}

static int set_queue_depth(struct ckptfs_options *options, const char *value,
			   struct ckptfs_error *err)
{
	return set_count("queue_depth", value, &options->engine.queue_depth, err);
}

static int set_threads(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	return set_count("threads", value, &options->engine.threads, err);
}

static int set_cache(struct ckptfs_options *options, const char *value, struct ckptfs_error *err)
{
	TRY(parse_size("cache", value, 0, INT64_MAX, &options->engine.cache, err));
	options->engine.cache_given = true;
	return 0;
}

static int set_cache_dir(struct ckptfs_options *options, const char *value,
			 struct ckptfs_error *err)
{
	AUTO_FREE char *current = *value == '/' ? strdup("") : getcwd(NULL, 0);

	if (!*value || strstr(value, "://"))
		return error_set(err, EINVAL, "cache_dir: it must be a folder on this machine");
	if (!current)
		return error_set(err, errno, "cache_dir: %s: %m", value);
	if (strlen(current) + strlen(value) + 1 >= PATH_MAX)
		return error_set(err, ENAMETOOLONG, "cache_dir: %s: the path is too long", value);
	stpcpy(stpcpy(stpcpy(options->engine.cache_dir, current), *value == '/' ? "" : "/"), value);
	return 0;
}

static int set_cache_dir_size(struct ckptfs_options *options, const char *value,
			      struct ckptfs_error *err)
{
	return parse_size("cache_dir_size", value, 32 * MIB, INT64_MAX,
			  &options->engine.cache_dir_size, err);
}

const struct option_spec option_specs[] = {
	{ "select", "GLOB", "only the entries whose stored names match; repeatable", false,
	  set_select },
	{ "exclude", "GLOB", "leave out the entries that match; repeatable", false, set_exclude },
	{ "strip", "PREFIX", "remove a prefix from names; repeatable", false, set_strip },
	{ "rename", "REGEX=TEXT", "replace matches in names, after strip; repeatable", false,
	  set_rename },
	{ "recipe", "NAME", "show a trainer's checkpoint as its model: auto, none or a trainer",
	  false, set_recipe },
	{ "dtype", "NAME", "cast F64, F32, F16 and BF16 tensors to one of these", false,
	  set_dtype },
	{ "keep", "GLOB", "do not cast the tensors that match; repeatable", false, set_keep },
	{ "assets", "DIR", "take config and tokenizer files from this folder", false, set_assets },
	{ "io", "MODE", "auto, direct, buffered or gds", true, set_io },
	{ "block_size", "SIZE", "the largest single request to storage", true, set_block_size },
	{ "queue_depth", "N", "requests that each thread keeps in flight", true, set_queue_depth },
	{ "threads", "N", "threads that read, decode and copy", true, set_threads },
	{ "cache", "SIZE", "memory for keeping what was read from disk", true, set_cache },
	{ "cache_dir", "DIR", "keep what was read from a URL on this disk, for every process", true,
	  set_cache_dir },
	{ "cache_dir_size", "SIZE", "the most that cache_dir holds", true, set_cache_dir_size },
	{ 0 },
};

struct ckptfs_options *ckptfs_options_new(void)
{
	return calloc(1, sizeof(struct ckptfs_options));
}

int ckptfs_options_set(struct ckptfs_options *options, const char *key, const char *value,
		       struct ckptfs_error *err)
{
	for (const struct option_spec *spec = option_specs; spec->key; spec++)
		if (!strcmp(key, spec->key))
			return spec->set(options, value, err);
	return error_set(err, EINVAL, "unknown option '%s'", key);
}

void ckptfs_options_free(struct ckptfs_options *options)
{
	if (!options)
		return;
	string_list_free(&options->select);
	string_list_free(&options->exclude);
	string_list_free(&options->strip);
	string_list_free(&options->rename);
	free(options->recipe);
	string_list_free(&options->keep);
	free(options->assets);
	free(options);
}
