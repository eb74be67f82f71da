/* ckptfs warm and evict: fill or empty a mount's cache, or on a plain path the page cache. */
#include <ckptfs/ioctl.h>

#include "cli/bar.h"
#include "cli/command.h"
#include "cli/page_cache.h"
#include "cli/visit.h"
#include "store/file.h"

struct order {
	const char *path;
	int fd;
	unsigned long command;
	struct cli_bar bar;
};

static int give_order(void *arg, struct progress *progress, struct ckptfs_error *err)
{
	const struct order *order = arg;
	struct ckptfs_ioc_run run = { 0 };

	(void)progress;
	if (!ioctl(order->fd, order->command, &run))
		return 0;
	if (!*run.result.message)
		return error_set(err, errno, "%s: %m", order->path);
	return error_set(err, errno, "%s: %s", order->path, run.result.message);
}

static int watch_order(void *arg, uint64_t done, uint64_t total)
{
	struct order *order = arg;
	struct ckptfs_ioc_progress progress = { .done = done, .total = total };

	ioctl(order->fd, CKPTFS_IOC_PROGRESS, &progress);
	if (cli_bar_update(&order->bar, progress.done, progress.total))
		ioctl(order->fd, CKPTFS_IOC_CANCEL);
	return 0;
}

static int order_daemon(const char *path, unsigned long command, const char *label,
			struct ckptfs_error *err)
{
	AUTO_CLOSE int fd = file_open_path(path);
	struct order order = { .path = path, .fd = fd, .command = command };
	struct task task = { .run = give_order, .arg = &order };
	int rc;

	if (fd < 0)
		return error_set(err, errno, "%s: %m", path);
	cli_bar_begin(&order.bar, label);
	rc = task_start(&task, err);
	if (rc == 0)
		rc = task_wait(&task, watch_order, &order, err);
	cli_bar_end(&order.bar);
	return rc;
}

static int warm_one(struct visitor *visitor, const char *path, struct ckptfs_error *err)
{
	return visitor->in_mount ? order_daemon(path, CKPTFS_IOC_WARM, "warming", err) :
				   page_cache_warm(path, err);
}

static int evict_one(struct visitor *visitor, const char *path, struct ckptfs_error *err)
{
	return visitor->in_mount ? order_daemon(path, CKPTFS_IOC_EVICT, "evicting", err) :
				   page_cache_evict(path, err);
}

static int change_all(struct visitor visitor, struct ckptfs_error *err)
{
	TRY(visit_checkpoints(&visitor, err));
	return visit_found_any(&visitor, err);
}

static int run_warm(const struct args *args, struct ckptfs_error *err)
{
	return change_all((struct visitor){ .root = args->operands[0], .act = warm_one }, err);
}

static int run_evict(const struct args *args, struct ckptfs_error *err)
{
	return change_all((struct visitor){ .root = args->operands[0], .act = evict_one }, err);
}

const struct command command_warm = {
	.name = "warm",
	.operands = "PATH",
	.summary = "read checkpoints into memory ahead of a load",
	.details =
		"In a mount, holds each checkpoint under PATH in the daemon's cache until it is evicted\n"
		"or replaced. On a plain path, reads each into the page cache.",
	.min_operands = 1,
	.max_operands = 1,
	.run = run_warm,
};

const struct command command_evict = {
	.name = "evict",
	.operands = "PATH",
	.summary = "drop checkpoints from memory",
	.details =
		"Drops each checkpoint under PATH from the mount's caches or, on a plain path, from\n"
		"the page cache.",
	.min_operands = 1,
	.max_operands = 1,
	.run = run_evict,
};
