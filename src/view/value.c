/* values/FQN: a value's text, which may have to be rendered from its blob. */
#include "format/format.h"
#include "view/layout.h"

struct blob {
	struct view *view;
	struct engine *engine;
};

static int read_blob(const struct source *source, void *to, size_t len, uint64_t offset,
		     struct ckptfs_error *err)
{
	const struct blob *blob = source->data;

	return view_read(blob->view, blob->engine, KEEP_NOTHING, to, offset, len, err);
}

int view_value(struct engine *engine, const struct catalog *catalog, const struct value *value,
	       struct view **out, struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *view = NULL;
	CLEANUP(buf_free) struct buf text = { 0 };
	struct blob blob = { .engine = engine };
	struct source source = { "its blob", value->blob.size, read_blob, .data = &blob };
	bool has_text = bytes_exist(&value->text);
	int rc;

	TRY(view_bytes(catalog, has_text ? &value->text : &value->blob, &view, err));
	blob.view = view;
	rc = has_text ? view_read_all(view, engine, &text, err) :
			format_render_blob(&source, &text, err);
	TRY(error_prefix(err, rc, "%s: value '%s'", catalog->path, value->name));
	if (!text.len || text.data[text.len - 1] != '\n')
		buf_puts(&text, "\n");
	return view_text(&text, out, err);
}
