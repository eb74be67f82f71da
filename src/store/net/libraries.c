#include "store/net/libraries.h"

#include <dlfcn.h>

struct libraries lib;
static struct ckptfs_error failure;

/* Only the first failure is kept. */
static void *found(void *address)
{
	if (!address && !failure.code)
		error_format(&failure, ELIBACC, "%s", dlerror());
	return address;
}

#define LOOK_UP(name) lib.name = (__typeof__(lib.name))found(dlsym(library, #name));

static void load(void)
{
	void *library = found(dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL));

	CURL_CALLS(LOOK_UP)
	library = found(dlopen("libexpat.so.1", RTLD_NOW | RTLD_LOCAL));
	EXPAT_CALLS(LOOK_UP)
	if (!failure.code && lib.curl_global_init(CURL_GLOBAL_DEFAULT))
		error_format(&failure, ELIBACC, "libcurl did not start");
}

int libraries_load(const char *path, struct ckptfs_error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load);
	if (!failure.code)
		return 0;
	return error_set(err, failure.code,
			 "%s: a URL needs libcurl with OpenSSL, and Expat (on Debian or Ubuntu, "
			 "libcurl4 and libexpat1): %s",
			 path, failure.message);
}
