/* The few types needed are declared here, since most CUDA installations lack cufile.h. */
#include "gpu/cufile.h"

#include <dlfcn.h>

#include "gpu/device.h"

struct status {
	int error, cuda_error;
};

struct descriptor {
	int type;
	union {
		int fd;
		void *other;
	};
	const void *operations;
};

#define DESCRIPTOR_IS_FD 1

struct properties {
	unsigned major, minor;
	size_t poll_threshold, max_direct_size;
	unsigned status_flags, control_flags;
	uint64_t rest[32]; /* more than any release has */
};

/* Compatibility mode, POSIX mode, and falling back after an error. */
#define MAY_FALL_BACK (1U << 1 | 1U << 2 | 1U << 4)

struct cufile_library {
	struct status (*open)(void);
	struct status (*close)(void);
	struct status (*get_properties)(struct properties *properties);
	struct status (*add_file)(void **handle, struct descriptor *descriptor);
	void (*remove_file)(void *handle);
	ssize_t (*read)(void *handle, void *base, size_t size, off_t offset, off_t base_offset);
	bool is_real;
};

struct cufile {
	const struct cufile_library *library;
	void *handle;
};

#define LOOK_UP(field, name) (library->field = (__typeof__(library->field))dlsym(loaded, name))

static int load_library(struct gpus *gpus, struct ckptfs_error *err)
{
	AUTO_FREE struct cufile_library *library = NULL;
	struct properties properties = { 0 };
	struct status status;
	void *loaded;

	LOCKED(&gpus->lock);
	if (gpus->cufile)
		return 0;
	library = calloc(1, sizeof(*library));
	if (!library)
		return error_no_memory(err);
	loaded = dlopen("libcufile.so.0", RTLD_NOW | RTLD_LOCAL);
	if (!loaded || !LOOK_UP(open, "cuFileDriverOpen") ||
	    !LOOK_UP(close, "cuFileDriverClose_v2") ||
	    !LOOK_UP(get_properties, "cuFileDriverGetProperties") ||
	    !LOOK_UP(add_file, "cuFileHandleRegister") ||
	    !LOOK_UP(remove_file, "cuFileHandleDeregister") || !LOOK_UP(read, "cuFileRead"))
		return error_set(err, ENOTSUP, "io=gds needs libcufile: %s", dlerror());
	status = library->open();
	if (status.error)
		return error_set(err, ENOTSUP, "io=gds: libcufile does not start: error %d",
				 status.error);
	library->is_real = !library->get_properties(&properties).error &&
			   !(properties.control_flags & MAY_FALL_BACK);
	gpus->cufile = TAKE(library);
	return 0;
}

void gpus_close_cufile(struct gpus *gpus)
{
	if (gpus->cufile)
		gpus->cufile->close();
	free(TAKE(gpus->cufile));
}

static int register_file(struct gpus *gpus, int fd, struct cufile **out, struct ckptfs_error *err)
{
	AUTO_FREE struct cufile *file = calloc(1, sizeof(*file));

	if (!file)
		return error_no_memory(err);
	TRY(load_library(gpus, err));
	file->library = gpus->cufile;
	if (!file->library
		     ->add_file(&file->handle,
				&(struct descriptor){ .type = DESCRIPTOR_IS_FD, .fd = fd })
		     .error)
		*out = TAKE(file);
	return 0;
}

int cufile_open(struct gpu *gpu, int fd, struct cufile **out, struct ckptfs_error *err)
{
	int rc;

	*out = NULL;
	TRY(driver_check(gpu->driver, gpu->driver->cuCtxPushCurrent(gpu->context),
			 "use the context", err));
	rc = register_file(gpu->gpus, fd, out, err);
	gpu->driver->cuCtxPopCurrent(&(CUcontext){ NULL });
	return rc;
}

void cufile_close(struct cufile *file)
{
	if (file)
		file->library->remove_file(file->handle);
	free(file);
}

bool cufile_is_real(const struct cufile *file)
{
	return file->library->is_real;
}

bool cufile_read(struct cufile *file, struct gpu *gpu, uint64_t address, uint64_t length,
		 uint64_t offset)
{
	ssize_t got;

	if (gpu->driver->cuCtxPushCurrent(gpu->context))
		return false;
	got = file->library->read(file->handle, as_pointer(address), length, (off_t)offset, 0);
	gpu->driver->cuCtxPopCurrent(&(CUcontext){ NULL });
	return got == (ssize_t)length;
}
