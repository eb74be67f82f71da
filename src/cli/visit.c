#include "cli/visit.h"

#include <stdio.h>

#include "format/format.h"

bool ask_mount(const char *path, unsigned long command, void *answer)
{
	AUTO_CLOSE int fd = path_is_url(path) ? -1 : file_open_path(path);
	struct ckptfs_ioc_version version = { 0 };

	return fd >= 0 && mount_identify(fd, &version) > 0 && !ioctl(fd, command, answer);
}

static int visit(void *arg, const char *path, struct ckptfs_error *err)
{
	struct visitor *visitor = arg;
	bool is_root = !strcmp(path, visitor->root);
	int rc = visitor->act(visitor, path, err);

	if (rc == -EINPROGRESS && !is_root)
		return 0;
	visitor->visited++;
	if (rc == 0 || rc == VISIT_ENOUGH || is_root || rc == -ECANCELED || rc == -ENOSPC ||
	    rc == -EPERM)
		return rc;
	fprintf(stderr, "ckptfs: %s\n", err->message);
	visitor->failed++;
	return 0;
}

int visit_checkpoints(struct visitor *visitor, struct ckptfs_error *err)
{
	const char *path = visitor->root;
	struct ckptfs_ioc_version version = { 0 };

	visitor->in_mount = ask_mount(path, CKPTFS_IOC_VERSION, &version);
	if (version.generation && !(version.features & CKPTFS_IOC_IS_CHECKPOINT))
		return error_set(err, EINVAL, "%s: is a part of a checkpoint; name its directory",
				 path);
	TRY(format_walk(path, visit, visitor, err));
	if (visitor->failed)
		return error_set(err, EIO, "%s: %zu of %zu checkpoints failed", path,
				 visitor->failed, visitor->visited);
	return 0;
}

int visit_found_any(const struct visitor *visitor, struct ckptfs_error *err)
{
	return visitor->visited ? 0 :
				  error_set(err, ENODATA, "%s: holds no checkpoint", visitor->root);
}
