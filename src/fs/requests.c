#include "fs/requests.h"

int check_run_flags(uint32_t flags, const uint32_t reserved[7], struct ckptfs_error *err)
{
	static const uint32_t zeros[7];

	if (flags & ~CKPTFS_IOC_RELEASE_GPU || memcmp(reserved, zeros, sizeof(zeros)) != 0)
		return error_set(err, EINVAL, "an unknown flag or a reserved field is set");
	return 0;
}

/* Checks a request and copies it. The copy's arrays are one allocation, which `start` owns. */
static int append(struct request_list *list, const struct catalog *catalog, struct request request,
		  const struct ckptfs_ioc_buffer *buffer, struct ckptfs_error *err)
{
	size_t ndim = (size_t)request.tensor->ndim, each = ndim * sizeof(int64_t);
	AUTO_FREE int64_t *numbers = NULL;
	struct request_size size;

	TRY(request_check_user(catalog, &request, &size, err));
	numbers = malloc(3 * each + 1);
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

	if (given->flags & ~CKPTFS_IOC_STRIDED)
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
	return append(list, catalog, request, &given->buffer, err);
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
	return load->length ? append(list, catalog, request, &load->buffer, err) : 0;
}

void request_list_free(struct request_list *list)
{
	shorten(list, 0, 0);
	free(list->requests.items);
	free(list->buffers.items);
	*list = (struct request_list){ 0 };
}
