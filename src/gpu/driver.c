/* Loads libcuda at run time, so that one binary serves machines with and without a GPU. */
#include "gpu/driver.h"

#include <dlfcn.h>

#define QUOTE(name) #name
#define LOOK_UP(name) (driver->name = (__typeof__(driver->name))dlsym(library, QUOTE(name)))

int driver_load(struct driver *driver, struct ckptfs_error *err)
{
	/* Never closed: the driver runs threads of its own. */
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);

	if (!library)
		return error_set(err, ENODEV, "no CUDA driver: %s", dlerror());
#define REQUIRE(name)       \
	if (!LOOK_UP(name)) \
		return error_set(err, ENODEV, "the CUDA driver is too old: it lacks " QUOTE(name));
	DRIVER_CALLS(REQUIRE)
#if HAVE_BATCH_COPY
	LOOK_UP(cuMemcpyBatchAsync);
#endif
	return driver_check(driver, driver->cuInit(0), "start the driver", err);
}

int driver_check(const struct driver *driver, CUresult result, const char *action,
		 struct ckptfs_error *err)
{
	const char *name = NULL;

	if (result == CUDA_SUCCESS)
		return 0;
	driver->cuGetErrorName(result, &name);
	return error_set(err, ENODEV, "CUDA: cannot %s: %s", action, name ? name : "unknown error");
}
