#include "format/model/config.h"

#include "format/model/names.h"
#include "parse/json.h"
#include "store/io.h"

int bytes_read(const struct bytes *bytes, const char *name, struct buf *out,
	       struct ckptfs_error *err)
{
	CLEANUP(io_free) struct io io = { 0 };
	const struct item *item;
	char *to;

	if (bytes->size > MAX_JSON_SIZE)
		return error_set(err, EFBIG, "%s is larger than %s", name,
				 human_size(MAX_JSON_SIZE).text);
	to = buf_extend(out, bytes->size);
	if (!to)
		return error_no_memory(err);
	if (bytes->literal)
		memcpy(to, bytes->literal, bytes->size);
	if (bytes->literal || !bytes->size)
		return 0;
	item = &bytes->stored->chunks.items->item;
	TRY(store_peek(item->store, &io, to, bytes->size, item->offset, err));
	return io_check(&io, err);
}

int asset_read(const struct asset *asset, struct buf *out, struct ckptfs_error *err)
{
	int rc = bytes_read(&asset->bytes, asset->name, out, err);

	return rc == -EFBIG ? error_prefix(err, rc, "%s", asset->file->path) : rc;
}

bool catalog_has_config(const struct catalog *catalog)
{
	return catalog_asset(catalog, CONFIG_NAME) || catalog_asset(catalog, ADAPTER_CONFIG_NAME);
}

/* A config that is damaged counts as far as it goes. Its loader will say what is wrong. */
static void each_string(struct buf *text, int (*visit)(void *, const struct json_string *),
			void *arg)
{
	if (text->len)
		(void)json_each_string((struct json_text){ text->data, text->len }, visit, arg,
				       NULL);
}

static bool is_top(const struct json_string *string, const char *key)
{
	return string->depth == 1 && !string->in_list && text_is(string->keys[0], key);
}

struct lookup {
	const char *key, *value;
};

static int look_up(void *arg, const struct json_string *string)
{
	struct lookup *lookup = arg;

	if (is_top(string, lookup->key))
		lookup->value = string->value.data;
	return 0;
}

const char *config_take_string(struct buf *text, const char *key)
{
	struct lookup lookup = { key, NULL };

	each_string(text, look_up, &lookup);
	return lookup.value;
}

/* ---- Editing. All else is copied as it stands, since printing would respell the numbers. ---- */

struct edit {
	bool (*applies)(const struct json_string *string);
	const char *replacement;
	const struct buf *text;
	size_t copied;
	struct buf *out;
};

static int replace(void *arg, const struct json_string *string)
{
	struct edit *edit = arg;

	if (edit->applies(string)) {
		buf_add(edit->out, edit->text->data + edit->copied, string->begin - edit->copied);
		buf_puts(edit->out, edit->replacement);
		edit->copied = string->end;
	}
	return 0;
}

static int edit_config(const struct asset *config, struct edit edit, struct buf *out,
		       struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 }, scratch = { 0 };

	TRY(asset_read(config, &text, err));
	buf_add(&scratch, text.data, text.len);
	TRY(buf_check(&scratch, err));
	edit.text = &text;
	edit.out = out;
	each_string(&scratch, replace, &edit);
	buf_add(out, text.data + edit.copied, text.len - edit.copied);
	return buf_check(out, err);
}

/* At any depth, since the parts of a composite model have configs of their own. */
static bool is_castable_dtype(const struct json_string *string)
{
	const struct json_text *key = string->keys + string->depth - 1;

	if (!string->depth || string->in_list ||
	    (!text_is(*key, "dtype") && !text_is(*key, "torch_dtype")))
		return false;
	for (enum ckptfs_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
		if (dtype_is_castable(dtype) && text_is(string->value, dtypes[dtype].torch_name))
			return true;
	return false;
}

int config_follow_dtype(struct catalog *catalog, const struct ckptfs_options *options,
			struct ckptfs_error *err)
{
	struct asset *config = catalog_asset(catalog, CONFIG_NAME);
	CLEANUP(buf_free) struct buf quoted = { 0 }, edited = { 0 };
	const char *literal;

	if (!options || !options->dtype || !config)
		return 0;
	buf_printf(&quoted, "\"%s\"", dtypes[options->dtype].torch_name);
	TRY(buf_check(&quoted, err));
	TRY(edit_config(config,
			(struct edit){ .applies = is_castable_dtype, .replacement = quoted.data },
			&edited, err));
	literal = arena_copy(&catalog->arena, edited.data, edited.len);
	if (!literal)
		return error_no_memory(err);
	config->bytes = (struct bytes){ .literal = literal, .size = edited.len };
	return 0;
}

static bool names_weights(const struct json_string *string)
{
	return is_top(string, WEIGHTS_KEY);
}

int config_for_usual_weights(const struct asset *config, struct buf *out, struct ckptfs_error *err)
{
	return edit_config(config, (struct edit){ .applies = names_weights, .replacement = "null" },
			   out, err);
}
