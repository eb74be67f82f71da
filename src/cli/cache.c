/* ckptfs warm, evict and status: a mount's cache, or on a plain path the page cache. */
#include <ckptfs/ioctl.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stddef.h>
#include <sys/vfs.h>

#include "base/buf.h"
#include "cli/cli.h"
#include "cli/page_cache.h"
#include "format/format.h"

#define ENOUGH (-EALREADY) /* ends a walk early */

struct visitor {
	const struct args *args;
	bool in_mount, json;
	int (*act)(struct visitor *visitor, const char *path, struct ckptfs_error *err);
	size_t visited, failed;
	struct buf rows;
	uint64_t unexplained; /* the bytes of a mount's cache that no row has yet */
};

static bool ask_mount(const char *path, unsigned long command, void *answer)
{
	AUTO_CLOSE int fd = file_open_path(path);
	struct ckptfs_ioc_version version = { 0 };
	struct statfs filesystem;

	return fd >= 0 && !fstatfs(fd, &filesystem) && filesystem.f_type == FUSE_SUPER_MAGIC &&
	       !ioctl(fd, CKPTFS_IOC_VERSION, &version) &&
	       version.signature == CKPTFS_IOC_SIGNATURE && !ioctl(fd, command, answer);
}

/* A step that is still being saved is passed over. One that fails does not stop the others. */
static int visit(void *arg, const char *path, struct ckptfs_error *err)
{
	struct visitor *visitor = arg;
	bool is_root = !strcmp(path, visitor->args->operands[0]);
	int rc = visitor->act(visitor, path, err);

	if (rc == -EINPROGRESS && !is_root)
		return 0;
	visitor->visited++;
	if (rc == 0 || rc == ENOUGH || is_root || rc == -ECANCELED || rc == -ENOSPC || rc == -EPERM)
		return rc;
	fprintf(stderr, "ckptfs: %s\n", err->message);
	visitor->failed++;
	return 0;
}

static int visit_all(struct visitor *visitor, struct ckptfs_error *err)
{
	const char *path = visitor->args->operands[0];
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

static int change_all(const struct args *args,
		      int (*act)(struct visitor *, const char *, struct ckptfs_error *),
		      struct ckptfs_error *err)
{
	struct visitor visitor = { .args = args, .act = act };

	TRY(visit_all(&visitor, err));
	return visitor.visited ?
		       0 :
		       error_set(err, ENODATA, "%s: holds no checkpoint", args->operands[0]);
}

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

static int run_warm(const struct args *args, struct ckptfs_error *err)
{
	return change_all(args, warm_one, err);
}

static int run_evict(const struct args *args, struct ckptfs_error *err)
{
	return change_all(args, evict_one, err);
}

/* `other` is what is held in a mount, and the files' size on a plain path. */
static void add_row(struct visitor *visitor, const char *path, uint64_t cached, uint64_t other)
{
	struct buf *rows = &visitor->rows;
	bool known = cached != RESIDENCY_UNKNOWN;

	if (visitor->json) {
		buf_printf(rows, "%s\n    {\"path\": ", rows->len ? "," : "");
		buf_add_json(rows, path, strlen(path));
		buf_printf(rows, known ? ", \"cached\": %" PRIu64 : ", \"cached\": null", cached);
		buf_printf(rows, ", \"%s\": %" PRIu64 "}", visitor->in_mount ? "held" : "size",
			   other);
		return;
	}
	if (!rows->len)
		buf_printf(rows, "%9s  %9s  CHECKPOINT\n", "CACHED",
			   visitor->in_mount ? "HELD" : "SIZE");
	buf_printf(rows, "%9s  %9s  ", known ? human_size(cached).text : "unknown",
		   human_size(other).text);
	buf_add_printable(rows, path, strlen(path));
	buf_puts(rows, "\n");
}

static int describe_one(struct visitor *visitor, const char *path, struct ckptfs_error *err)
{
	struct ckptfs_ioc_status status = { 0 };
	uint64_t cached, size;

	if (!visitor->in_mount) {
		TRY(page_cache_measure(path, &cached, &size, err));
		add_row(visitor, path, cached, size);
		return 0;
	}
	if (ask_mount(path, CKPTFS_IOC_STATUS, &status) && status.checkpoint_cached)
		add_row(visitor, path, status.checkpoint_cached, status.checkpoint_held);
	visitor->unexplained -= MIN(visitor->unexplained, status.checkpoint_cached);
	/* To go on would only make the daemon open the rest of a tree. */
	return visitor->unexplained ? 0 : ENOUGH;
}

#define COUNTER(field, label, is_size)                                            \
	{                                                                         \
#field, label, offsetof(struct ckptfs_ioc_status, field), is_size \
	}

static const struct {
	const char *key, *label;
	size_t offset;
	bool is_size;
} counters[] = {
	COUNTER(cache_limit, "cache limit", true),
	COUNTER(cached, "cached", true),
	COUNTER(held, "held by warm", true),
	COUNTER(mapped, "all buffers", true),
	COUNTER(pinned, "pinned", true),
	COUNTER(disk_bytes, "read from disk", true),
	COUNTER(page_cache_bytes, "page cache hits", true),
	COUNTER(cache_bytes, "cache hits", true),
	COUNTER(delivered_bytes, "delivered", true),
	COUNTER(uploaded_bytes, "uploaded", true),
	COUNTER(running_loads, "running loads", false),
	COUNTER(queued_requests, "queued requests", false),
	COUNTER(slots_in_use, "slots in use", false),
	COUNTER(open_gpus, "open GPUs", false),
	COUNTER(open_handles, "open files", false),
	COUNTER(open_checkpoints, "open checkpoints", false),
	COUNTER(nodes, "inodes", false),
};

static void print_counters(const struct ckptfs_ioc_status *status, bool json)
{
	/* In the order of the bits CKPTFS_IOC_PATH_*. */
	static const char *const paths[] = { "io_uring", "pread",    "direct",
					     "buffered", "unpinned", "cufile" };
	const char *separator = "";

	for (size_t i = 0; i < COUNT_OF(counters); i++) {
		uint64_t value;

		memcpy(&value, (const char *)status + counters[i].offset, sizeof(value));
		if (json)
			printf("  \"%s\": %" PRIu64 ",\n", counters[i].key, value);
		else if (counters[i].is_size)
			printf("%-18s%s\n", counters[i].label, human_size(value).text);
		else
			printf("%-18s%" PRIu64 "\n", counters[i].label, value);
	}
	printf(json ? "  \"paths\": [" : "%-18s", "I/O paths");
	for (size_t i = 0; i < COUNT_OF(paths); i++) {
		if (status->paths >> i & 1) {
			printf(json ? "%s\"%s\"" : "%s%s", separator, paths[i]);
			separator = ", ";
		}
	}
	puts(json ? "]," : status->paths ? "" : "none yet");
}

static int run_status(const struct args *args, struct ckptfs_error *err)
{
	struct visitor visitor = { .args = args,
				   .json = args_flag(args, "json"),
				   .act = describe_one };
	struct ckptfs_ioc_status status = { 0 };
	bool in_mount = ask_mount(args->operands[0], CKPTFS_IOC_STATUS, &status);
	CLEANUP(buf_free) struct buf rows = { 0 };
	int rc;

	visitor.unexplained = status.cached;
	rc = visit_all(&visitor, err);
	rc = rc == ENOUGH ? 0 : rc;
	rows = visitor.rows;
	TRY(buf_check(&rows, err));
	if (rc < 0 && !visitor.failed)
		return rc;
	if (!in_mount && !visitor.visited)
		return error_set(err, ENODATA, "%s: holds no checkpoint", args->operands[0]);
	if (visitor.json)
		puts("{");
	if (in_mount)
		print_counters(&status, visitor.json);
	if (visitor.json)
		printf("  \"checkpoints\": [%s]\n}\n", rows.len ? rows.data : "");
	else if (rows.len)
		printf("%s%s", in_mount ? "\n" : "", rows.data);
	return rc;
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

const struct command command_status = {
	.name = "status",
	.operands = "PATH",
	.summary = "show what is in memory, and a mount's counters",
	.min_operands = 1,
	.max_operands = 1,
	.flags = (const struct flag[]){ { "json", 0, NULL, "print JSON" }, { 0 } },
	.run = run_status,
};
