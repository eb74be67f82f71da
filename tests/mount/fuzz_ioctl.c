/*
 * The input is the argument of an ADD or a LOAD. Whatever is accepted then runs into a host buffer
 * of exactly the size that the daemon would demand of the destination, where ASan guards both ends.
 */
#include <assert.h>
#include <stdio.h>
#include <sys/mman.h>

#include "../fuzz/fuzz.h"
#include "engine/transfer.h"
#include "format/format.h"
#include "fs/requests.h"

#define HEADER                                                                      \
	"{\"a\":{\"dtype\":\"F32\",\"shape\":[5,7,3],\"data_offsets\":[0,420]},"    \
	"\"b\":{\"dtype\":\"BF16\",\"shape\":[64],\"data_offsets\":[420,548]},"     \
	"\"c\":{\"dtype\":\"F4\",\"shape\":[4,6],\"data_offsets\":[548,560]},"      \
	"\"d\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[560,568]},"        \
	"\"e\":{\"dtype\":\"F6_E2M3\",\"shape\":[2,8],\"data_offsets\":[568,580]}," \
	"\"f\":{\"dtype\":\"U8\",\"shape\":[3,0],\"data_offsets\":[580,580]}}"

static struct catalog *catalog;
static struct engine *engine;

static void open_checkpoint(void)
{
	struct __attribute__((packed)) {
		uint64_t length;
		char header[sizeof(HEADER) - 1 + 580];
	} file = { sizeof(HEADER) - 1, HEADER };
	int fd = memfd_create("checkpoint", 0);
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	if (write(fd, &file, sizeof(file)) < 0 ||
	    format_open(path, NULL, NULL, &catalog, NULL) < 0 ||
	    engine_new(NULL, 0, &engine, NULL) < 0)
		abort();
}

static void run_request(struct request request)
{
	struct transfer transfer = {
		.engine = engine, .catalog = catalog, .requests = &request, .count = 1
	};
	AUTO_FREE void *destination = NULL;
	struct request_size size;

	if (request_check_user(catalog, &request, &size, NULL) < 0)
		abort();
	if (size.reach > MIB)
		return;
	destination = malloc(size.reach);
	request.address = (uint64_t)destination;
	if (transfer_run(&transfer, NULL) < 0)
		abort();
}

/* The input begins where the result ends, since nothing reads that. */
static void fill(void *argument, size_t room, const uint8_t *data, size_t size)
{
	size_t skipped = sizeof(struct ckptfs_ioc_result);

	memcpy((char *)argument + skipped, data, MIN(size, room - skipped));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	CLEANUP(request_list_free) struct request_list list = { 0 };
	struct ckptfs_ioc_add add = { 0 };
	struct ckptfs_ioc_load load = { 0 };
	struct ckptfs_error err;
	int rc;

	if (!catalog)
		open_checkpoint();
	fill(&add, sizeof(add), data, size);
	rc = request_list_add(&list, catalog, &add, &err);
	assert(list.requests.count == (rc < 0 ? 0 : add.count));
	fill(&load, sizeof(load), data, size);
	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct tensor *tensor = catalog->tensors.items[i];
		struct box box;

		box_set(&box, tensor->ndim, NULL, tensor->shape);
		request_list_load(&list, catalog, tensor, &box, &load, &err);
	}
	assert(list.buffers.count == list.requests.count);
	for (size_t i = 0; i < list.requests.count; i++)
		run_request(list.requests.items[i]);
	return 0;
}
