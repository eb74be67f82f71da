/*
 * npy/FQN.npy, in version 1.0 of NumPy's format: a magic string, the length of a header, the header
 * as a Python literal that ends in a newline at a multiple of 64 bytes, then the values.
 */
#include "view/segments.h"
#include "view/terms.h"
#include "view/view.h"

#define MAGIC "\x93NUMPY\x01\x00"
#define PREAMBLE 10 /* the magic string and the length */

static enum ckptfs_dtype numpy_dtype(enum ckptfs_dtype dtype)
{
	if (dtypes[dtype].numpy_descr)
		return dtype;
	return dtypes[dtype].kind == DTYPE_COMPLEX ? CKPTFS_C64 : CKPTFS_F32;
}

int view_npy(const struct catalog *catalog, const struct tensor *tensor, struct view **out,
	     struct ckptfs_error *err)
{
	CLEANUP(view_freep) struct view *view = view_new(catalog, 0);
	struct buf *head;

	if (!view)
		return error_no_memory(err);
	view->widened = numpy_dtype(tensor->dtype);
	if (!convert_supported(tensor->dtype, view->widened))
		return tensor_error(err, ENOTSUP, catalog->path, tensor,
				    "%s cannot be shown as a NumPy array",
				    dtypes[tensor->dtype].name);
	head = &view->head;
	buf_add(head, MAGIC "??", PREAMBLE);
	buf_printf(head, "{'descr': '%s', 'fortran_order': False, 'shape': (",
		   dtypes[view->widened].numpy_descr);
	add_terms(head, tensor->ndim, tensor->shape, ", ");
	buf_puts(head, tensor->ndim == 1 ? ",), } " : "), } ");
	view_pad_head(view, ' ', 64);
	TRY(buf_check(head, err));
	head->data[head->len - 1] = '\n';
	head->data[PREAMBLE - 2] = (char)(head->len - PREAMBLE);
	head->data[PREAMBLE - 1] = (char)((head->len - PREAMBLE) >> 8);
	TRY(view_add_box(view, tensor, NULL, NULL, err));
	*out = TAKE(view);
	return 0;
}
