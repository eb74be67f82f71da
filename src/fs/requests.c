#include "fs/requests.h"

#include "catalog/derive.h"

#define EVERY_OTHER_BITS 0x1f00U
#define NO_DIMENSION (-1)

int check_run_flags(uint32_t flags, const uint32_t reserved[7], struct ckptfs_error *err)
{
	static const uint32_t zeros[7];

	if (flags & ~CKPTFS_IOC_RELEASE_GPU || memcmp(reserved, zeros, sizeof(zeros)) != 0)
		return error_set(err, EINVAL, "an unknown flag or a reserved field is set");
	return 0;
}

/* The box is known to fit without the gaps. */
static bool can_alternate(const struct request *request, int d)
{
	const struct tensor *tensor = request->tensor;

	return d < tensor->ndim && dtypes[tensor->stored].cell_values == 1 &&
	       box_volume(d, request->size) == 1 && box_volume(tensor->ndim, request->size) &&
	       request->start[d] + 2 * (request->size[d] - 1) < tensor->shape[d];
}

/*
 * Checks a request and copies it. The copy's arrays are one allocation, which `start` owns. After
 * them comes the dimension in which it takes every other index.
 */
static int append(struct request_list *list, const struct catalog *catalog, struct request request,
		  int alternating, const struct ckptfs_ioc_buffer *buffer, struct ckptfs_error *err)
{
	size_t ndim = (size_t)request.tensor->ndim, each = ndim * sizeof(int64_t);
	AUTO_FREE int64_t *numbers = NULL;
	struct request_size size;

	TRY(request_check_user(catalog, &request, &size, err));
	if (alternating != NO_DIMENSION && !can_alternate(&request, alternating))
		return tensor_error(err, EINVAL, catalog->path, request.tensor,
				    "the box cannot take every other index of dimension %d",
				    alternating);
	numbers = malloc(3 * each + sizeof(*numbers));
	if (!numbers || !ARRAY_PUSH(&list->buffers))
		return error_no_memory(err);
	if (!ARRAY_PUSH(&list->requests)) {
		list->buffers.count--;
		return error_no_memory(err);
	}
	if (request.strides)
		request.strides = memcpy(numbers + 2 * ndim, request.strides, each);
	request.size = memcpy(numbers + ndim, request.size, each);
	memcpy(numbers, request.start, each);
	numbers[3 * ndim] = alternating;
	request.start = TAKE(numbers);
	list->requests.items[list->requests.count - 1] = request;
	list->buffers.items[list->buffers.count - 1] = *buffer;
	list->bytes += size.bytes;
	return 0;
}

static int add_one(struct request_list *list, const struct catalog *catalog,
		   const struct ckptfs_ioc_request *given, struct ckptfs_error *err)
{
	struct request request = { .start = given->start, .size = given->size };
	int alternating = (int)((given->flags & EVERY_OTHER_BITS) / CKPTFS_IOC_EVERY_OTHER(0)) - 1;

	if (given->flags & ~(CKPTFS_IOC_STRIDED | EVERY_OTHER_BITS))
		return error_set(err, EINVAL, "a request has an unknown flag");
	if (given->tensor >= catalog->tensors.count)
		return error_set(err, EINVAL, "%s: has no tensor with the id %" PRIu32,
				 catalog->path, given->tensor);
	request.tensor = catalog->tensors.items[given->tensor];
	if (given->flags & CKPTFS_IOC_STRIDED)
		request.strides = given->strides;
	if (memchr(given->dtype, 0, sizeof(given->dtype)))
		request.dtype = ckptfs_dtype_parse(given->dtype);
	if (*given->dtype && !request.dtype)
		return tensor_error(err, EINVAL, catalog->path, request.tensor,
				    "unknown dtype '%.16s'", given->dtype);
	return append(list, catalog, request, alternating, &given->buffer, err);
}

static void shorten(struct request_list *list, size_t count, uint64_t bytes)
{
	while (list->requests.count > count)
		free((void *)list->requests.items[--list->requests.count].start);
	list->buffers.count = count;
	list->bytes = bytes;
}

int request_list_add(struct request_list *list, const struct catalog *catalog,
		     const struct ckptfs_ioc_add *add, struct ckptfs_error *err)
{
	size_t count = list->requests.count;
	uint64_t bytes = list->bytes;

	if (add->reserved)
		return error_set(err, EINVAL, "a reserved field is set");
	if (add->count > CKPTFS_IOC_BATCH)
		return error_set(err, EINVAL, "one ADD takes at most %d requests",
				 CKPTFS_IOC_BATCH);
	if (add->generation && add->generation != catalog->generation)
		return error_set(err, ESTALE, "%s: changed after the checkpoint was opened",
				 catalog->path);
	if (count + add->count > CKPTFS_IOC_MAX_REQUESTS)
		return error_set(err, E2BIG, "one handle takes at most %u requests",
				 CKPTFS_IOC_MAX_REQUESTS);
	for (size_t i = 0; i < add->count; i++) {
		int rc = add_one(list, catalog, &add->requests[i], err);

		if (rc < 0) {
			shorten(list, count, bytes);
			return error_in_request(err, rc, count + i);
		}
	}
	return 0;
}

int request_list_load(struct request_list *list, const struct catalog *catalog,
		      const struct tensor *tensor, const struct box *box,
		      const struct ckptfs_ioc_load *load, struct ckptfs_error *err)
{
	uint64_t size = dtype_bytes(tensor->dtype, box_volume(box->ndim, box->size));
	struct request request = { .tensor = tensor,
				   .start = box->start,
				   .size = box->size,
				   .skip = load->offset,
				   .length = load->length };

	TRY(check_run_flags(load->flags, load->reserved, err));
	if (load->offset > size || load->length > size - load->offset)
		return tensor_error(err, EINVAL, catalog->path, tensor,
				    "%" PRIu64 " bytes at %" PRIu64 " run past the file's %" PRIu64,
				    load->length, load->offset, size);
	return load->length ? append(list, catalog, request, NO_DIMENSION, &load->buffer, err) : 0;
}

/* Turns it into a request for a tensor that is just those rows. */
static int cut_rows(struct catalog *owner, struct request *request, int d, struct ckptfs_error *err)
{
	const struct tensor *source = request->tensor;
	struct excerpt excerpt = { source, .first = request->start[d], .step = 2,
				   .count = request->size[d] };
	int ndim = source->ndim - d;
	int64_t *start =
		arena_copy(&owner->arena, request->start + d, (size_t)ndim * sizeof(*start));
	struct tensor *rows;
	struct box whole;

	if (!start)
		return error_no_memory(err);
	memcpy(excerpt.indexes, request->start, (size_t)d * sizeof(*start));
	box_set(&whole, ndim, NULL, source->shape + d);
	whole.size[0] = excerpt.count;
	TRY(catalog_derive_tensor(owner, source->name, source, ndim, whole.size, &rows, err));
	TRY(tensor_add_excerpt(owner, rows, &excerpt, err));
	start[0] = 0;
	request->tensor = rows;
	request->start = start;
	request->size += d;
	request->strides = request->strides ? request->strides + d : NULL;
	return tensor_seal(owner, rows, err);
}

int request_list_resolve(const struct request_list *list, struct catalog *owner,
			 const struct request **out, struct ckptfs_error *err)
{
	struct request *requests =
		arena_alloc(&owner->arena, (list->requests.count + 1) * sizeof(*requests));

	if (!requests)
		return error_no_memory(err);
	for (size_t i = 0; i < list->requests.count; i++) {
		const struct request *given = &list->requests.items[i];
		int alternating = (int)given->start[3 * (size_t)given->tensor->ndim];

		requests[i] = *given;
		if (alternating != NO_DIMENSION)
			TRY(error_in_request(err, cut_rows(owner, &requests[i], alternating, err),
					     i));
	}
	*out = requests;
	return 0;
}

void request_list_free(struct request_list *list)
{
	shorten(list, 0, 0);
	free(list->requests.items);
	free(list->buffers.items);
	*list = (struct request_list){ 0 };
}
