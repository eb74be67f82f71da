/* values/FQN: a value's text, which may have to be rendered from its blob. */
#include "format/format.h"
#include "view/view.h"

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

/* Returns what format_render_blob() does, or 0 for a stored text. */
static int read_text(struct engine *engine, const struct catalog *catalog,
		     const struct value *value, bool from_blob, struct buf *text,
		     struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *view = NULL;
	struct blob blob = { .engine = engine };
	struct source source = { "its blob", value->blob.size, read_blob, .data = &blob };
	int rc;

	TRY(view_bytes(catalog, from_blob ? &value->blob : &value->text, &view, err));
	blob.view = view;
	rc = from_blob ? format_render_blob(&source, text, err) :
			 view_read_all(view, engine, text, err);
	return rc < 0 ? error_prefix(err, rc, "%s: value '%s'", catalog->path, value->name) : rc;
}

int view_value(struct engine *engine, const struct catalog *catalog, const struct value *value,
	       struct view **out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	TRY(read_text(engine, catalog, value, !bytes_exist(&value->text), &text, err));
	if (!text.len || text.data[text.len - 1] != '\n')
		buf_puts(&text, "\n");
	return view_text(&text, out, err);
}

int view_value_omits(struct engine *engine, const struct catalog *catalog,
		     const struct value *value, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	return read_text(engine, catalog, value, true, &text, err);
}
