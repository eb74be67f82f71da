/*
 * Loads a file of a ckptfs mount onto GPU 0 with one ioctl, and writes what arrived to stdout.
 *
 *   cc ioctl_load.c -I"${CUDA_HOME:-/usr/local/cuda}/include" -lcuda -o ioctl_load
 *   ./ioctl_load /mnt/model/chunks/model.embed_tokens.weight/0of2 | sha256sum
 */
#include <ckptfs/ioctl.h>
#include <cuda.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define CUDA(call) ((call) == CUDA_SUCCESS ? (void)0 : errx(1, "%s failed", #call))

int main(int argc, char **argv)
{
	struct ckptfs_ioc_load load = { .flags = CKPTFS_IOC_RELEASE_GPU };
	struct stat file;
	CUdevice device;
	CUcontext context;
	CUdeviceptr tensor;
	void *copy;
	int fd;

	if (argc != 2)
		errx(2, "usage: ioctl_load FILE");
	fd = open(argv[1], O_RDONLY);
	if (fd < 0 || fstat(fd, &file))
		err(1, "%s", argv[1]);
	load.length = file.st_size;
	if (!load.length)
		return 0;

	CUDA(cuInit(0));
	CUDA(cuDeviceGet(&device, 0));
	CUDA(cuDevicePrimaryCtxRetain(&context, device));
	CUDA(cuCtxPushCurrent(context));
	CUDA(cuMemAlloc(&tensor, load.length));

	/* The daemon finds the buffer by its handle and device, and replies once it is full. */
	CUDA(cuIpcGetMemHandle((CUipcMemHandle *)load.buffer.handle, tensor));
	CUDA(cuDeviceGetUuid_v2((CUuuid *)load.buffer.device, device));
	if (ioctl(fd, CKPTFS_IOC_LOAD, &load))
		errx(1, "%s: %s", argv[1],
		     *load.result.message ? load.result.message : strerror(errno));

	copy = malloc(load.length);
	if (!copy)
		err(1, "malloc");
	CUDA(cuMemcpyDtoH(copy, tensor, load.length));
	if (fwrite(copy, load.length, 1, stdout) != 1)
		err(1, "stdout");
	free(copy);
	CUDA(cuMemFree(tensor));
	return 0;
}
