/* gpu/gpu.h in a build without the CUDA headers. No device opens, so the rest is never reached. */
#include "gpu/cufile.h"
#include "gpu/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter) */
/* clang-format off */

static int absent(struct ckptfs_error *err)
{
	return error_set(err, ENODEV, "ckptfs was built without the CUDA headers, so it cannot use a GPU");
}

struct gpus *gpus_new(bool daemon) { return malloc(1); }
void gpus_close(struct gpus *gpus) {}
void gpus_free(struct gpus *gpus) { free(gpus); }
size_t gpus_count(struct gpus *gpus) { return 0; }
bool gpus_failed(struct gpus *gpus) { return false; }
int gpu_by_ordinal(struct gpus *gpus, int ordinal, struct gpu **out, struct ckptfs_error *err) { return absent(err); }
int gpu_by_uuid(struct gpus *gpus, const uint8_t uuid[16], struct gpu **out, struct ckptfs_error *err) { return absent(err); }
int gpu_find_allocation(struct gpus *gpus, uint64_t address, struct gpu_allocation *out, struct ckptfs_error *err) { return absent(err); }

int gpu_ordinal(const struct gpu *gpu) { abort(); }
const char *gpu_name(const struct gpu *gpu) { abort(); }
int gpu_numa_node(const struct gpu *gpu) { abort(); }
int gpu_alloc(struct gpu *gpu, uint64_t size, uint64_t *address, struct ckptfs_error *err) { abort(); }
void gpu_free(struct gpu *gpu, uint64_t address) {}
int gpu_export(struct gpu *gpu, uint64_t base, struct ckptfs_ioc_buffer *buffer, struct ckptfs_error *err) { abort(); }
int gpu_import(struct gpu *gpu, const struct ckptfs_ioc_buffer *buffer, struct gpu_allocation *out, struct ckptfs_error *err) { abort(); }
void gpu_unimport(const struct gpu_allocation *import) { abort(); }
bool gpu_pin(struct gpu *gpu, void *data, size_t size) { abort(); }
void gpu_unpin(struct gpu *gpu, void *data) { abort(); }
int gpu_wait_for_caller(const struct gpu_allocation *allocation, const struct caller_streams *streams, struct ckptfs_error *err) { abort(); }
int gpu_queue_take(struct gpu *gpu, struct gpu_queue **out, struct ckptfs_error *err) { abort(); }
void gpu_queue_batch(struct gpu_queue *queue) { abort(); }
void gpu_queue_return(struct gpu_queue *queue) {}
int gpu_queue_copy(struct gpu_queue *queue, enum gpu_direction direction, const struct gpu_rows *rows, struct ckptfs_error *err) { abort(); }
bool gpu_has_kernels(struct gpu *gpu) { abort(); }
int gpu_queue_deliver(struct gpu_queue *queue, const struct gpu_delivery *delivery, unsigned frames, struct ckptfs_error *err) { abort(); }
int gpu_queue_encode(struct gpu_queue *queue, const struct gpu_encoding *encoding, unsigned frames, struct ckptfs_error *err) { abort(); }
int gpu_queue_update(struct gpu_queue *queue, const struct gpu_delivery *deliveries, unsigned count, struct ckptfs_error *err) { abort(); }
int gpu_queue_fingerprint(struct gpu_queue *queue, struct gpu_region *regions, unsigned count, struct ckptfs_error *err) { abort(); }
int gpu_queue_flush(struct gpu_queue *queue, struct ckptfs_error *err) { abort(); }
int gpu_queue_wait(struct gpu_queue *queue, struct ckptfs_error *err) { abort(); }
int cufile_open(struct gpu *gpu, int fd, struct cufile **out, struct ckptfs_error *err) { abort(); }
void cufile_close(struct cufile *file) {}
bool cufile_is_real(const struct cufile *file) { abort(); }
bool cufile_read(struct cufile *file, struct gpu *gpu, uint64_t address, uint64_t length, uint64_t offset) { abort(); }

/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */
