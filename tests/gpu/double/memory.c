/*
 * The double's memory. What cuMemAlloc gives lies in a System V segment: another process can attach
 * it by a number in the IPC handle, it needs no descriptor, and it vanishes with its last user.
 */
#include <stddef.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "double.h"

/* Above all that a CPU maps, so that a dereference faults. */
#define DEVICE_BASE ((uint64_t)0xd0 << 48)
#define VMM_GRANULE (2 * MIB)

enum { ALIGNMENT = 512, FRESH_BYTE = 0xCD };

struct handle {
	uint64_t serial, size;
	int64_t segment, owner, device;
	uint64_t zero[2];
	uint64_t seal;
};

_Static_assert(sizeof(struct handle) == sizeof(CUipcMemHandle), "one is copied to the other");

/* A segment holds its handle, which cuMemFree erases, and then the bytes. */
static struct handle *handle_of(const struct region *region)
{
	return (struct handle *)region->bytes - 1;
}

static uint64_t seal_of(const struct handle *handle)
{
	uint64_t seal = 1;

	for (size_t i = 0; i < offsetof(struct handle, seal); i++)
		seal = seal * 1000003 + ((const uint8_t *)handle)[i];
	return seal;
}

/* In order of address. */
static TAILQ_HEAD(, region) regions = TAILQ_HEAD_INITIALIZER(regions);

bool is_device_address(uint64_t address)
{
	return address >= DEVICE_BASE;
}

static struct region *region_within(uint64_t address, uint64_t size)
{
	struct region *region;

	TAILQ_FOREACH(region, &regions, link)
		if (address < region->base + region->size && region->base < address + size)
			return region;
	return NULL;
}

struct region *region_at(uint64_t address)
{
	return region_within(address, 1);
}

/* The lowest that fits, so that allocations touch and a freed address soon comes back. */
static uint64_t free_address(uint64_t size)
{
	uint64_t address = DEVICE_BASE + ((uint64_t)(getpid() & 0xfff) << 36);
	const struct region *region;

	TAILQ_FOREACH(region, &regions, link)
		if (region->base >= address && region->base < address + size)
			address = round_up(region->base + region->size, ALIGNMENT);
	return address;
}

static _Atomic int64_t *counter_of(enum region_kind kind)
{
	if (kind == REGION_PINNED)
		return &state->pins;
	return kind == REGION_IMPORT ? &state->imports : &state->allocations;
}

static void release_bytes(const struct region *region)
{
	if (region->kind == REGION_PLAIN)
		handle_of(region)->seal = 0;
	/* Unlike shmdt(), this tells ThreadSanitizer that the addresses may be used again. */
	if (region->kind == REGION_PLAIN || region->kind == REGION_IMPORT)
		munmap(handle_of(region), sizeof(*handle_of(region)) + region->size);
	else if (region->kind != REGION_PINNED)
		free(region->bytes);
}

/* Takes over the bytes. */
static CUresult region_add(struct region model, CUdeviceptr *address)
{
	struct region *region = model.bytes ? malloc(sizeof(*region)) : NULL, *next;

	if (!region) {
		release_bytes(&model);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	*region = model;
	region->base = model.base ?: free_address(model.size);
	if (model.kind != REGION_VMM) {
		region->usable = model.size;
		region->context = current_context();
	}
	TAILQ_FOREACH(next, &regions, link)
		if (next->base > region->base)
			break;
	if (next)
		TAILQ_INSERT_BEFORE(next, region, link);
	else
		TAILQ_INSERT_TAIL(&regions, region, link);
	++*counter_of(model.kind);
	*address = region->base;
	return CUDA_SUCCESS;
}

static void region_remove(struct region *region)
{
	if (region->copies)
		misuse("gave up memory that %u queued copies use", region->copies);
	if (region->kind == REGION_PINNED && msync(region->bytes, 1, MS_ASYNC) && errno == ENOMEM)
		misuse("unmapped memory while it was pinned");
	TAILQ_REMOVE(&regions, region, link);
	--*counter_of(region->kind);
	release_bytes(region);
	free(region);
}

void regions_end(CUcontext context)
{
	for (struct region *region = TAILQ_FIRST(&regions), *next; region; region = next) {
		next = TAILQ_NEXT(region, link);
		if (region->context == context && region->kind != REGION_VMM)
			region_remove(region);
	}
}

/* For the calls that give memory back, which do so even when told to fail. */
static struct region *region_to_end(uint64_t base, enum region_kind kind, const char *call)
{
	struct region *region = region_at(base);

	if (!region || region->base != base || region->kind != kind)
		misuse("%s of an address that is not its to free", call);
	if (kind != REGION_VMM && !current_context())
		misuse("%s without a context", call);
	return region;
}

static struct handle *attach(int segment)
{
	void *start = shmat(segment, NULL, 0);

	return (intptr_t)start == -1 ? NULL : start;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size)
{
	ENTER_CONTEXT();
	struct region region = { .kind = REGION_PLAIN, .size = size };
	struct handle *handle;

	if (!size)
		return CUDA_ERROR_INVALID_VALUE;
	region.segment = shmget(IPC_PRIVATE, sizeof(*handle) + size, 0666);
	if (region.segment < 0)
		return CUDA_ERROR_OUT_OF_MEMORY;
	handle = attach(region.segment);
	shmctl(region.segment, IPC_RMID, NULL);
	if (!handle)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*handle = (struct handle){ .serial = now_ns(),
				   .size = size,
				   .segment = region.segment,
				   .owner = getpid(),
				   .device = current_context()->device };
	handle->seal = seal_of(handle);
	region.bytes = (uint8_t *)(handle + 1);
	memset(region.bytes, FRESH_BYTE, MIN(size, MIB));
	return region_add(region, address);
}

static CUresult free_after_copies(CUdeviceptr address, enum region_kind kind)
{
	LOCKED(&driver_lock);
	CUresult result = enter_context();
	struct region *region = region_to_end(address, kind, "cuMemFree");

	streams_drain(region->context);
	region_remove(region);
	return result;
}

CUresult cuMemFree(CUdeviceptr address)
{
	return free_after_copies(address, REGION_PLAIN);
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream)
{
	ENTER_CONTEXT();
	struct region region = { .kind = REGION_POOL, .size = size, .bytes = malloc(size) };

	(void)stream;
	return region_add(region, address);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
	(void)stream;
	return free_after_copies(address, REGION_POOL);
}

/* ---- Virtual memory management: equal chunks, mapped in order ---- */

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
			     unsigned long long flags)
{
	ENTER();
	if (size % VMM_GRANULE || alignment || hint || flags)
		return CUDA_ERROR_INVALID_VALUE;
	return region_add(
		(struct region){ .kind = REGION_VMM, .size = size, .bytes = malloc(size) },
		address);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size)
{
	LOCKED(&driver_lock);

	(void)size;
	region_remove(region_to_end(address, REGION_VMM, "cuMemAddressFree"));
	return CUDA_SUCCESS;
}

/* A chunk's handle is just its device. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *chunk, size_t size,
		     const CUmemAllocationProp *properties, unsigned long long flags)
{
	ENTER();
	*chunk = (CUmemGenericAllocationHandle)properties->location.id;
	return size % VMM_GRANULE || flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle chunk)
{
	(void)chunk;
	return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
		  CUmemGenericAllocationHandle chunk, unsigned long long flags)
{
	ENTER();
	struct region *region = region_at(address);

	if (!region || region->kind != REGION_VMM || offset || flags)
		return CUDA_ERROR_INVALID_VALUE;
	region->chunk = size;
	region->context = primary_context((CUdevice)chunk);
	return CUDA_SUCCESS;
}

static CUresult set_usable(CUdeviceptr address, uint64_t size)
{
	LOCKED(&driver_lock);
	struct region *region = region_at(address);

	if (!region || region->base != address || !region->chunk)
		return CUDA_ERROR_INVALID_VALUE;
	region->usable = size;
	return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
			size_t count)
{
	(void)access;
	return set_usable(address, count ? size : 0);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size)
{
	(void)size;
	return set_usable(address, 0);
}

/* ---- Questions about an address ---- */

static const struct region *usable_region_at(uint64_t address)
{
	const struct region *region = region_at(address);

	return region && address - region->base < region->usable ? region : NULL;
}

/* For VMM memory the answer is one mapped chunk, which a tensor may well outgrow. */
CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	ENTER_CONTEXT();
	const struct region *region = usable_region_at(address);
	uint64_t extent;

	if (!region)
		return CUDA_ERROR_NOT_FOUND;
	extent = region->chunk ?: region->size;
	if (base)
		*base = region->base + round_down(address - region->base, extent);
	if (size)
		*size = extent;
	return CUDA_SUCCESS;
}

static void get_attribute(const struct region *region, CUpointer_attribute attribute, void *out)
{
	switch (attribute) {
	case CU_POINTER_ATTRIBUTE_CONTEXT:
		*(CUcontext *)out = region->kind == REGION_POOL || region->kind == REGION_VMM ?
					    NULL :
					    region->context;
		break;
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
		*(unsigned *)out = 0;
		if (region->size)
			*(unsigned *)out = region->kind == REGION_PINNED ? CU_MEMORYTYPE_HOST :
									   CU_MEMORYTYPE_DEVICE;
		break;
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		*(int *)out = region->size ? region->context->ordinal : CU_DEVICE_INVALID;
		break;
	/* The driver's booleans are documented without a size, so this writes the least. */
	case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
		*(bool *)out = region->size && region->kind == REGION_PLAIN;
		break;
	case CU_POINTER_ATTRIBUTE_IS_MANAGED:
		*(bool *)out = false;
		break;
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
		*(CUdeviceptr *)out = region->base;
		break;
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
		*(size_t *)out = region->size;
		break;
	default:
		misuse("the double lacks pointer attribute %d", attribute);
	}
}

/* An address that the driver does not know is no error: it gets empty answers. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **out,
				CUdeviceptr address)
{
	ENTER();
	static const struct region unknown;
	const struct region *region = usable_region_at(address) ?: &unknown;

	for (unsigned i = 0; i < count; i++)
		get_attribute(region, attributes[i], out[i]);
	return CUDA_SUCCESS;
}

/* ---- Legacy IPC ---- */

CUresult cuIpcGetMemHandle(CUipcMemHandle *out, CUdeviceptr address)
{
	ENTER_CONTEXT();
	const struct region *region = region_at(address);

	if (state->no_export)
		return CUDA_ERROR_NOT_SUPPORTED;
	if (!region || region->kind != REGION_PLAIN)
		return CUDA_ERROR_INVALID_VALUE;
	memcpy(out, handle_of(region), sizeof(*out));
	return CUDA_SUCCESS;
}

static struct region *find_import(const struct handle *handle)
{
	struct region *region;

	TAILQ_FOREACH(region, &regions, link)
		if (region->kind == REGION_IMPORT &&
		    !memcmp(handle_of(region), handle, sizeof(*handle)))
			return region;
	return NULL;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle opaque, unsigned flags)
{
	ENTER_CONTEXT();
	struct handle handle, *start;
	struct region *region;

	memcpy(&handle, &opaque, sizeof(handle));
	if (handle.seal != seal_of(&handle) || flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
		return CUDA_ERROR_INVALID_VALUE;
	if (handle.owner == getpid() || handle.device != current_context()->device)
		return CUDA_ERROR_INVALID_CONTEXT;
	if (state->no_import)
		return CUDA_ERROR_MAP_FAILED;
	state->imports_made++;
	region = find_import(&handle);
	if (region) {
		region->opens++;
		*address = region->base;
		return CUDA_SUCCESS;
	}
	start = attach((int)handle.segment);
	if (!start)
		return CUDA_ERROR_INVALID_HANDLE;
	if (memcmp(start, &handle, sizeof(handle)) != 0) {
		shmdt(start);
		return CUDA_ERROR_INVALID_HANDLE;
	}
	return region_add((struct region){ .kind = REGION_IMPORT,
					   .size = handle.size,
					   .bytes = (uint8_t *)(start + 1),
					   .segment = (int)handle.segment,
					   .opens = 1 },
			  address);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
	LOCKED(&driver_lock);
	CUresult result = enter_context();
	struct region *region = region_to_end(address, REGION_IMPORT, "cuIpcCloseMemHandle");
	struct shmid_ds status;

	if (region->context != current_context())
		misuse("closed an import in another context");
	if (!handle_of(region)->seal || shmctl(region->segment, IPC_STAT, &status) ||
	    status.shm_nattch < 2)
		misuse("an import outlived its allocation");
	if (!--region->opens)
		region_remove(region);
	return result;
}

/* ---- Pinning ---- */

CUresult cuMemHostRegister(void *data, size_t size, unsigned flags)
{
	ENTER_CONTEXT();
	struct region region = {
		.kind = REGION_PINNED, .base = (uintptr_t)data, .size = size, .bytes = data
	};
	CUdeviceptr address;

	if (!data || !size || flags > 0xf)
		return CUDA_ERROR_INVALID_VALUE;
	if (state->no_pin)
		return CUDA_ERROR_OPERATING_SYSTEM;
	if (region_within(region.base, size))
		return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
	return region_add(region, &address);
}

CUresult cuMemHostUnregister(void *data)
{
	LOCKED(&driver_lock);
	CUresult result = enter_context();

	if (result == CUDA_ERROR_NOT_INITIALIZED)
		return result;
	region_remove(region_to_end((uintptr_t)data, REGION_PINNED, "cuMemHostUnregister"));
	return result;
}

/* Tests of the double read its counters instead. */
CUresult cuMemGetInfo(size_t *available, size_t *total)
{
	*available = *total = 0;
	return CUDA_ERROR_NOT_SUPPORTED;
}
