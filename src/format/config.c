#include "format/config.h"

#include "base/buf.h"
#include "parse/json.h"
#include "store/io.h"

#define CONFIG_NAME "config.json"
#define JSON_SPACE " \t\r\n"

static int read_stored(const struct bytes *bytes, struct buf *out, struct ckptfs_error *err)
{
	const struct item *item = &bytes->stored->chunks.items->item;
	const struct file *file = item->store->file;
	CLEANUP(io_free) struct io io = { 0 };
	char *to;

	if (bytes->size > MAX_JSON_SIZE)
		return error_set(err, EFBIG, "%s: " CONFIG_NAME " is larger than %s", file->path,
				 human_size(MAX_JSON_SIZE).text);
	to = buf_extend(out, bytes->size);
	if (!to)
		return error_no_memory(err);
	TRY(store_peek(item->store, &io, to, bytes->size, item->offset, err));
	return io_check(&io, err);
}

/* ---- Editing. A parser would refuse Python's Infinity, and would respell the numbers. ---- */

/* Passes over a string, or over one character of anything else. */
static const char *after_token(const char *at)
{
	if (*at++ != '"')
		return at;
	for (; *at && *at != '"'; at++)
		at += *at == '\\' && at[1];
	return at + (*at == '"');
}

static bool is_string(const char *at, const char *word)
{
	return *at == '"' && !strncmp(at + 1, word, strlen(word)) && at[1 + strlen(word)] == '"';
}

/* If a key that gives a castable dtype is at `at`, where its value begins; else NULL. */
static const char *dtype_value(const char *at)
{
	if (!is_string(at, "dtype") && !is_string(at, "torch_dtype"))
		return NULL;
	at = after_token(at);
	at += strspn(at, JSON_SPACE);
	if (*at++ != ':')
		return NULL;
	at += strspn(at, JSON_SPACE);
	for (enum ckptfs_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
		if (dtype_is_castable(dtype) && is_string(at, dtypes[dtype].torch_name))
			return at;
	return NULL;
}

/* At any depth, since the parts of a composite model have configs of their own. */
static void replace_dtypes(const struct buf *text, enum ckptfs_dtype dtype, struct buf *out)
{
	const char *copied = text->data;

	for (const char *at = text->data; *at; at = after_token(at)) {
		const char *value = dtype_value(at);

		if (!value)
			continue;
		buf_add(out, copied, (size_t)(value - copied));
		buf_printf(out, "\"%s\"", dtypes[dtype].torch_name);
		copied = after_token(value);
	}
	buf_add(out, copied, (size_t)(text->data + text->len - copied));
}

int config_follow_dtype(struct catalog *catalog, const struct ckptfs_options *options,
			struct ckptfs_error *err)
{
	struct asset *config = table_get(&catalog->asset_names, CONFIG_NAME, strlen(CONFIG_NAME));
	CLEANUP(buf_free) struct buf text = { 0 }, edited = { 0 };
	const char *literal;

	if (!options || !options->dtype || !config || !config->bytes.size)
		return 0;
	TRY(read_stored(&config->bytes, &text, err));
	replace_dtypes(&text, options->dtype, &edited);
	TRY(buf_check(&edited, err));
	literal = arena_copy(&catalog->arena, edited.data, edited.len);
	if (!literal)
		return error_no_memory(err);
	config->bytes = (struct bytes){ .literal = literal, .size = edited.len };
	return 0;
}
