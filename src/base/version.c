#include <ckptfs/ckptfs.h>

const char *ckptfs_version(void)
{
	return PACKAGE_VERSION;
}
