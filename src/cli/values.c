#include "cli/values.h"

#include "format/faults.h"
#include "format/torch/blob.h"
#include "view/view.h"

static int read_value(const struct diff *diff, int side, const struct value *value, bool blob,
		      struct buf *out, struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *view = NULL;

	out->len = 0;
	TRY(blob ? view_bytes(diff->catalogs[side], &value->blob, &view, err) :
		   view_value(diff->engine, diff->catalogs[side], value, &view, err));
	return view_read_all(view, diff->engine, out, err);
}

static bool same_bytes(const struct buf *a, const struct buf *b)
{
	return a->len == b->len && (!a->len || !memcmp(a->data, b->data, a->len));
}

int judge_values(const struct diff *diff, const struct value *const values[2],
		 struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf a = { 0 }, b = { 0 };
	int omits;

	TRY(read_value(diff, 0, values[0], false, &a, err));
	TRY(read_value(diff, 1, values[1], false, &b, err));
	if (!same_bytes(&a, &b))
		return DIFF_VALUE;
	if (values[0]->kind == VALUE_DESCRIBED || values[1]->kind == VALUE_DESCRIBED)
		return DIFF_UNSURE;
	if (!bytes_exist(&values[0]->blob) || !bytes_exist(&values[1]->blob))
		return DIFF_EQUAL;
	TRY(read_value(diff, 0, values[0], true, &a, err));
	TRY(read_value(diff, 1, values[1], true, &b, err));
	if (same_bytes(&a, &b))
		return DIFF_EQUAL;
	/* An object can be pickled in many ways, so blobs decide only what text cannot. */
	omits = view_value_omits(diff->engine, diff->catalogs[0], values[0], err);
	if (omits < 0)
		return is_bad_content(omits) ? DIFF_VALUE : omits;
	if (!omits)
		return DIFF_EQUAL;
	return blob_is_rewritten(&a) == blob_is_rewritten(&b) ? DIFF_VALUE : DIFF_UNSURE;
}
