#include "format/torch/tensor.h"

/* A function and the tuple of its arguments. */
struct call {
	const char *name;
	pickle_ref args;
};

static const char *after(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

static struct call call_of(const struct pickle *pickle, pickle_ref ref)
{
	return (struct call){ pickle_class(pickle, ref), pickle_part(pickle, ref, PICKLE_ARGS) };
}

static bool makes_parameter(struct call call)
{
	return after(call.name, "torch._utils._rebuild_parameter") ||
	       !strcmp(call.name, "torch.nn.parameter.Parameter");
}

static bool makes_subclass(struct call call)
{
	return after(call.name, "torch.") && strstr(call.name, "._rebuild_from_type");
}

bool torch_is_tensor(const struct pickle *pickle, pickle_ref ref)
{
	struct call call = call_of(pickle, ref);

	return after(call.name, "torch.") &&
	       (strstr(call.name, "._rebuild_") || makes_parameter(call));
}

const char *torch_subclass(const struct pickle *pickle, pickle_ref ref)
{
	struct call call = call_of(pickle, ref);

	return makes_subclass(call) ? pickle_global(pickle, pickle_item(pickle, call.args, 1)) : "";
}

/* Looks through parameters, the tensors of devices such as XLA, and plain ones with attributes. */
static struct call unwrap(const struct pickle *pickle, struct call call)
{
	for (int depth = 0; depth < 4; depth++) {
		const char *type = pickle_global(pickle, pickle_item(pickle, call.args, 1));
		pickle_ref first = pickle_item(pickle, call.args, 0);

		if (makes_parameter(call) ||
		    !strcmp(call.name, "torch._utils._rebuild_device_tensor_from_cpu_tensor"))
			call = call_of(pickle, first);
		else if (!makes_subclass(call))
			break;
		else if (!strcmp(type, "torch.Tensor") ||
			 !strcmp(type, "torch.nn.parameter.Parameter"))
			call = (struct call){ pickle_global(pickle, first),
					      pickle_item(pickle, call.args, 2) };
		else
			call = (struct call){ type, 0 };
	}
	return call;
}

pickle_ref torch_call_args(const struct pickle *pickle, pickle_ref ref, const char *function)
{
	struct call call = unwrap(pickle, call_of(pickle, ref));

	return strcmp(call.name, function) ? 0 : call.args;
}

static int refuse_kind(const char *name, struct ckptfs_error *err)
{
	static const char *const kinds[][2] = {
		{ "_rebuild_sparse", "sparse" }, { "_rebuild_qtensor", "quantized" },
		{ "_rebuild_nested", "nested" }, { "_rebuild_njt", "nested" },
		{ "_rebuild_meta", "meta" },
	};

	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		if (strstr(name, kinds[i][0]))
			return error_set(err, ENOTSUP, "%s tensors are not supported", kinds[i][1]);
	return error_set(err, ENOTSUP, "tensors made by '%s' are not supported", name);
}

int torch_dtype_decode(const struct pickle *pickle, pickle_ref ref, enum ckptfs_dtype *dtype,
		       struct ckptfs_error *err)
{
	const char *name = after(pickle_global(pickle, ref), "torch.");

	for (*dtype = CKPTFS_BOOL; name && *dtype < DTYPE_COUNT; ++*dtype)
		if (dtypes[*dtype].torch_name && !strcmp(name, dtypes[*dtype].torch_name))
			return 0;
	return error_set(err, ENOTSUP, "unknown dtype '%s'", pickle_global(pickle, ref));
}

int torch_terms_decode(const struct pickle *pickle, pickle_ref ref, enum ckptfs_dtype dtype,
		       int64_t terms[CKPTFS_MAX_DIMS], struct ckptfs_error *err)
{
	struct pickle_items items = pickle_items(pickle, ref);

	if (pickle_type(pickle, ref) != PICKLE_TUPLE && pickle_type(pickle, ref) != PICKLE_LIST)
		return error_set(err, EBADMSG, "its sizes are missing");
	if (items.count > CKPTFS_MAX_DIMS)
		return error_set(err, EFBIG, "it has more than %d dimensions", CKPTFS_MAX_DIMS);
	if (!items.count && dtypes[dtype].cell_values > 1)
		return error_set(err, ENOTSUP, "a scalar of packed values is not supported");
	for (size_t d = 0; d < items.count; d++)
		if (!pickle_int(pickle, items.at[d], &terms[d]) || terms[d] < 0 ||
		    (d == items.count - 1 &&
		     __builtin_mul_overflow(terms[d], dtypes[dtype].cell_values, &terms[d])))
			return error_set(err, EBADMSG, "a size or stride is negative or overflows");
	return (int)items.count;
}

static bool take_bytes(const struct pickle *pickle, pickle_ref count, enum ckptfs_dtype dtype,
		       int64_t *bytes)
{
	return pickle_int(pickle, count, bytes) && *bytes >= 0 &&
	       !__builtin_mul_overflow(*bytes, dtypes[dtype].cell_size, bytes);
}

int torch_storage_decode(const struct pickle *pickle, pickle_ref id, struct torch_storage *storage,
			 struct ckptfs_error *err)
{
	const char *class = pickle_global(pickle, pickle_item(pickle, id, 1));
	const char *name = strrchr(class, '.');
	int64_t size;

	storage->key = pickle_string(pickle, pickle_item(pickle, id, 2));
	if (!pickle_string_is(pickle, pickle_item(pickle, id, 0), "storage") || !storage->key ||
	    !name)
		return error_set(err, EBADMSG, "it has no storage");
	storage->dtype = strcmp(name, ".UntypedStorage") ? CKPTFS_DTYPE_NONE : CKPTFS_U8;
	for (int i = CKPTFS_BOOL; i < DTYPE_COUNT && !storage->dtype; i++)
		if (dtypes[i].torch_storage && !strcmp(name + 1, dtypes[i].torch_storage))
			storage->dtype = (enum ckptfs_dtype)i;
	if (!storage->dtype)
		return error_set(err, ENOTSUP, "%s dtype '%s'",
				 name[1] == 'Q' ? "quantized" : "unknown", class);
	if (pickle_is_given(pickle, pickle_item(pickle, id, 5)))
		return error_set(err, ENOTSUP, "views of storages are not supported");
	if (!take_bytes(pickle, pickle_item(pickle, id, 4), storage->dtype, &size))
		return error_set(err, EBADMSG, "the size of its storage is negative or overflows");
	storage->size = (uint64_t)size;
	return 0;
}

static int take_layout(const struct pickle *pickle, pickle_ref args, struct torch_tensor *tensor,
		       struct ckptfs_error *err)
{
	pickle_ref strides = pickle_item(pickle, args, 3);
	bool valid;

	TRY(tensor->ndim = torch_terms_decode(pickle, pickle_item(pickle, args, 2), tensor->dtype,
					      tensor->shape, err));
	valid = pickle_items(pickle, strides).count == (size_t)tensor->ndim &&
		take_bytes(pickle, pickle_item(pickle, args, 1), tensor->dtype, &tensor->offset);
	for (int d = 0; valid && d < tensor->ndim; d++) {
		tensor->strides[d] = 0;
		valid = tensor->shape[d] <= 1 || take_bytes(pickle, pickle_item(pickle, strides, d),
							    tensor->dtype, &tensor->strides[d]);
	}
	return valid ? 0 :
		       error_set(err, EBADMSG,
				 "its offset or strides are negative, missing or overflow");
}

int torch_tensor_decode(const struct pickle *pickle, pickle_ref ref, struct torch_tensor *tensor,
			struct ckptfs_error *err)
{
	struct call call = unwrap(pickle, call_of(pickle, ref));
	const char *version = after(call.name, "torch._utils._rebuild_tensor");
	pickle_ref storage = pickle_item(pickle, call.args, 0), flags;
	bool is_v3 = version && !strcmp(version, "_v3");

	if (!version || (*version && strcmp(version, "_v2") != 0 && !is_v3))
		return refuse_kind(call.name, err);
	storage = pickle_type(pickle, storage) == PICKLE_PERSISTENT ?
			  *pickle_body(pickle, storage) :
			  0;
	TRY(torch_storage_decode(pickle, storage, &tensor->storage, err));
	tensor->dtype = tensor->storage.dtype;
	if (is_v3)
		TRY(torch_dtype_decode(pickle, pickle_item(pickle, call.args, 6), &tensor->dtype,
				       err));
	flags = pickle_item(pickle, call.args, 6 + is_v3);
	tensor->fixups =
		pickle_is_true(pickle, pickle_field(pickle, flags, "neg")) ? FIXUP_NEGATE : 0;
	if (pickle_is_true(pickle, pickle_field(pickle, flags, "conj")) &&
	    dtypes[tensor->dtype].kind == DTYPE_COMPLEX)
		tensor->fixups |= FIXUP_CONJUGATE;
	return take_layout(pickle, call.args, tensor, err);
}
