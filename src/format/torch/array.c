#include "format/torch/array.h"

/* From dtype("f4") and the like, which lack the mark of the byte order. */
static enum ckptfs_dtype numpy_dtype(const struct pickle *pickle, pickle_ref dtype)
{
	pickle_ref code = pickle_item(pickle, pickle_part(pickle, dtype, PICKLE_ARGS), 0);

	for (int i = 0; i < DTYPE_COUNT; i++)
		if (dtypes[i].numpy_descr &&
		    pickle_string_is(pickle, code, dtypes[i].numpy_descr + 1))
			return (enum ckptfs_dtype)i;
	return CKPTFS_DTYPE_NONE;
}

/*
 * Protocol 5 has _frombuffer(bytes, dtype, shape, order). The earlier ones have _reconstruct() and
 * the state (version, shape, dtype, whether in Fortran's order, bytes).
 */
static int take_ndarray(const struct pickle *pickle, pickle_ref ref, struct torch_array *array,
			struct ckptfs_error *err)
{
	bool is_buffer = !strcmp(pickle_short_class(pickle, ref), "_frombuffer");
	pickle_ref parts = pickle_part(pickle, ref, is_buffer ? PICKLE_ARGS : PICKLE_STATE);
	pickle_ref bytes = pickle_item(pickle, parts, is_buffer ? 0 : 4);
	pickle_ref dtype = pickle_item(pickle, parts, is_buffer ? 1 : 2);
	pickle_ref order = pickle_item(pickle, parts, 3);
	uint64_t size;

	/* It may be a call: of bytes() for none, of bytearray(), or of an encode() that was
	 * skipped. */
	if (pickle_type(pickle, bytes) == PICKLE_OBJECT)
		bytes = pickle_item(pickle, pickle_part(pickle, bytes, PICKLE_ARGS), 0);
	if (pickle_type(pickle, bytes) == PICKLE_SKIPPED)
		return error_set(err, ENOTSUP, "it was saved as a NumPy array of over 64 MiB");
	array->held = numpy_dtype(pickle, dtype);
	if (!array->held || (bytes && pickle_type(pickle, bytes) != PICKLE_BYTES) ||
	    (is_buffer && pickle_items(pickle, parts).count != 4))
		return error_set(err, ENOTSUP, "it was saved as an unknown kind of NumPy array");
	TRY(array->ndim = torch_terms_decode(pickle, pickle_item(pickle, parts, is_buffer ? 2 : 1),
					     array->held, array->shape, err));
	array->is_fortran = pickle_is_true(pickle, order) || pickle_string_is(pickle, order, "F");
	array->is_big_endian = pickle_string_is(
		pickle, pickle_item(pickle, pickle_part(pickle, dtype, PICKLE_STATE), 1), ">");
	array->data = pickle_body(pickle, bytes);
	array->size = pickle_count(pickle, bytes);
	size = dtype_bytes(array->held, box_volume(array->ndim, array->shape));
	return size == array->size ? 0 : error_set(err, EBADMSG, "its array has the wrong size");
}

int torch_array_decode(const struct pickle *pickle, pickle_ref ref, struct torch_array *array,
		       struct ckptfs_error *err)
{
	pickle_ref args =
		torch_call_args(pickle, ref, "torch._utils._rebuild_device_tensor_from_numpy") ?:
			torch_call_args(pickle, ref, "torch._utils._rebuild_xla_tensor");

	if (!args)
		return 0;
	array->ref = args;
	TRY(take_ndarray(pickle, pickle_item(pickle, args, 0), array, err));
	TRY(torch_dtype_decode(pickle, pickle_item(pickle, args, 1), &array->dtype, err));
	if (array->dtype != array->held &&
	    (!dtype_is_castable(array->dtype) || !dtype_is_castable(array->held)))
		return error_set(err, ENOTSUP, "a %s tensor that was saved as a NumPy array of %s",
				 dtypes[array->dtype].name, dtypes[array->held].name);
	return 1;
}

static int decode(const struct store *store, struct io *io, const struct span *spans, size_t count,
		  struct ckptfs_error *err)
{
	(void)io, (void)err;
	for (const struct span *span = spans; span < spans + count; span++)
		if (span->offset < store->size)
			memcpy(span->data, (const char *)store->state + span->offset,
			       MIN(span->length, store->size - span->offset));
	return 0;
}

int torch_array_place(struct catalog *catalog, const struct file *file,
		      const struct torch_array *array, struct tensor *tensor,
		      struct ckptfs_error *err)
{
	static const struct store_codec in_memory = { .grain = IO_ALIGN, .decode = decode };
	struct conversion how = { array->held, array->dtype, array->dtype,
				  array->is_big_endian ? FIXUP_BIG_ENDIAN : 0 };
	size_t cells = array->size / dtypes[array->held].cell_size;
	int64_t strides[CKPTFS_MAX_DIMS], stride = dtypes[array->dtype].cell_size;
	uint64_t size = cells * (uint64_t)stride;
	struct store *store = arena_alloc(&catalog->arena, sizeof(*store));
	void *data = arena_alloc(&catalog->arena, size + 1);
	struct chunk *chunk;

	if (!store || !data)
		return error_no_memory(err);
	convert(how, data, array->data, cells);
	store_init(store, file, &in_memory, array->ref, size);
	store->state = data;
	TRY(catalog_add_chunk(catalog, tensor, NULL, NULL, &(struct item){ store, 0, size, 0 },
			      &chunk, err));
	for (int d = 0; chunk && d < array->ndim; stride *= array->shape[d++])
		strides[d] = stride;
	return chunk ? chunk_place(tensor, chunk, store, 0, size,
				   array->is_fortran ? strides : NULL, 0, err) :
		       0;
}
