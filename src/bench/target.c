#include "bench/target.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

#include "catalog/build.h"

#define STAGING_SIZE (256 * MIB)

static int describe_file(struct target *target, const char *path, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = realpath(path, NULL);
	struct catalog_file *file;

	if (!absolute)
		return error_set(err, errno, "%s: %m", path);
	TRY(catalog_new(absolute, NULL, &target->catalog, err));
	TRY(catalog_add_file(target->catalog, absolute, FILE_DATA, &file, NULL, err));
	TRY(catalog_store_bytes(target->catalog, &file->store, 0, target->size, &target->bytes,
				err));
	return catalog_seal(target->catalog, NULL, err);
}

static int allocate(struct target *target, struct ckptfs_error *err)
{
	void *host;

	target->host_size = target->window;
	if (target->device >= 0) {
		target->host_size = MIN(target->window, STAGING_SIZE);
		target->gpus = gpus_new(false);
		if (!target->gpus)
			return error_no_memory(err);
		TRY(gpu_by_ordinal(target->gpus, target->device, &target->gpu, err));
		TRY(gpu_alloc(target->gpu, target->window, &target->address, err));
	}
	host = mmap(NULL, target->host_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
		    -1, 0);
	if (host == MAP_FAILED)
		return error_no_memory(err);
	madvise(host, target->host_size, MADV_HUGEPAGE);
	target->host = host;
	if (target->gpu)
		target->pinned = gpu_pin(target->gpu, host, target->host_size);
	else
		target->address = (uintptr_t)host;
	return target_fill(target, 0, err);
}

int target_open(struct target *target, uint64_t size, uint64_t memory, struct ckptfs_error *err)
{
	struct stat status;

	if (stat(target->path, &status))
		return error_set(err, errno, "%s: %m", target->path);
	target->is_folder = S_ISDIR(status.st_mode);
	if (target->is_folder) {
		target->size = round_up(size, IO_ALIGN);
	} else if (!S_ISREG(status.st_mode)) {
		return error_set(err, EINVAL, "%s: neither a regular file nor a folder",
				 target->path);
	} else if (!status.st_size) {
		return error_set(err, EINVAL, "%s: the file is empty", target->path);
	} else {
		target->size = MIN(size, (uint64_t)status.st_size);
		TRY(describe_file(target, target->path, err));
	}
	target->window = MIN(round_up(target->size, IO_ALIGN),
			     MAX(round_down(memory, SLOT_SIZE), SLOT_SIZE));
	return allocate(target, err);
}

static void forget_file(struct target *target)
{
	catalog_freep(&target->catalog);
	target->catalog = NULL;
	output_close(&target->output);
}

void target_close(struct target *target)
{
	forget_file(target);
	if (target->pinned)
		gpu_unpin(target->gpu, target->host);
	if (target->host)
		munmap(target->host, target->host_size);
	if (target->gpu && target->address)
		gpu_free(target->gpu, target->address);
	if (target->gpus)
		gpus_free(target->gpus);
}

/* The output is never published, so nothing ever gets this name. */
int target_begin_file(struct target *target, bool direct, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf path = { 0 };

	forget_file(target);
	buf_printf(&path, "%s/.ckptfs-bench", target->path);
	TRY(buf_check(&path, err));
	return output_open(&target->output, path.data, direct, err);
}

int target_end_file(struct target *target, struct ckptfs_error *err)
{
	if (fsync(target->output.fd))
		return error_set(err, errno, "%s: %m", target->output.path);
	return describe_file(target, target->output.temp, err);
}

static const struct file *target_file(const struct target *target)
{
	return &target->catalog->files.items[0]->file;
}

int target_evict(const struct target *target, struct ckptfs_error *err)
{
	return file_evict(target_file(target), err);
}

int target_copy(const struct target *target, enum gpu_direction direction, void *host, uint64_t at,
		uint64_t length, struct ckptfs_error *err)
{
	struct gpu_rows rows = { .width = length, .height = 1 };
	struct gpu_queue *queue;
	int rc;

	rows.to = direction == GPU_UPLOAD ? target->address + at : (uintptr_t)host;
	rows.from = direction == GPU_UPLOAD ? (uintptr_t)host : target->address + at;
	TRY(gpu_queue_take(target->gpu, &queue, err));
	rc = gpu_queue_copy(queue, direction, &rows, err);
	if (rc == 0)
		rc = gpu_queue_wait(queue, err);
	gpu_queue_return(queue);
	return rc;
}

int target_fill(const struct target *target, uint64_t seed, struct ckptfs_error *err)
{
	uint64_t *words = (uint64_t *)target->host, state = seed << 48;

	for (uint64_t at = 0; at < target->window; at += target->host_size) {
		uint64_t length = MIN(target->host_size, target->window - at);

		for (size_t i = 0; i < length / sizeof(*words); i++) {
			state += 0x9e3779b97f4a7c15;
			words[i] = (state ^ state >> 29) * 0xbf58476d1ce4e5b9;
		}
		if (target->gpu)
			TRY(target_copy(target, GPU_UPLOAD, words, at, length, err));
	}
	return 0;
}

int target_validate(const struct target *target, uint64_t offset, uint64_t length,
		    struct ckptfs_error *err)
{
	AUTO_FREE uint8_t *expected = malloc(SLOT_SIZE);
	CLEANUP(io_free) struct io io = { 0 };
	struct source source = source_of_file(target_file(target), &io);

	if (!expected)
		return error_no_memory(err);
	for (uint64_t at = offset; at < offset + length; at += SLOT_SIZE) {
		uint64_t part = MIN(SLOT_SIZE, offset + length - at);
		uint8_t *found = target->host + (target->gpu ? 0 : at % target->window);

		TRY(source_read(&source, expected, part, at, err));
		if (target->gpu)
			TRY(target_copy(target, GPU_DOWNLOAD, found, at % target->window, part,
					err));
		if (memcmp(found, expected, part) != 0)
			return error_set(
				err, EIO,
				"%s: validation failed: memory and file differ in the %" PRIu64
				" bytes at %" PRIu64,
				target->path, part, at);
	}
	return 0;
}
