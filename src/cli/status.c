/* ckptfs status: what a mount's cache or the page cache holds, and a mount's counters. */
#include <ckptfs/ioctl.h>
#include <stddef.h>

#include "base/buf.h"
#include "cli/command.h"
#include "cli/page_cache.h"
#include "cli/visit.h"

struct report {
	struct visitor visitor;
	bool json;
	struct buf rows;
	uint64_t unexplained; /* the bytes of a mount's cache that no row has yet */
};

static void report_free(struct report *report)
{
	buf_free(&report->rows);
}

/* `other` is what is held in a mount, and the files' size on a plain path. */
static void add_row(struct report *report, const char *path, uint64_t cached, uint64_t other)
{
	struct buf *rows = &report->rows;
	bool known = cached != RESIDENCY_UNKNOWN;

	if (report->json) {
		buf_printf(rows, "%s\n    {\"path\": ", rows->len ? "," : "");
		buf_add_json(rows, path, strlen(path));
		buf_printf(rows, known ? ", \"cached\": %" PRIu64 : ", \"cached\": null", cached);
		buf_printf(rows, ", \"%s\": %" PRIu64 "}",
			   report->visitor.in_mount ? "held" : "size", other);
		return;
	}
	if (!rows->len)
		buf_printf(rows, "%9s  %9s  CHECKPOINT\n", "CACHED",
			   report->visitor.in_mount ? "HELD" : "SIZE");
	buf_printf(rows, "%9s  %9s  ", known ? human_size(cached).text : "unknown",
		   human_size(other).text);
	buf_add_printable(rows, path, strlen(path));
	buf_puts(rows, "\n");
}

static int describe_one(struct visitor *visitor, const char *path, struct ckptfs_error *err)
{
	struct report *report = (struct report *)visitor;
	struct ckptfs_ioc_status status = { 0 };
	uint64_t cached, size;

	if (!visitor->in_mount) {
		TRY(page_cache_measure(path, &cached, &size, err));
		add_row(report, path, cached, size);
		return 0;
	}
	if (ask_mount(path, CKPTFS_IOC_STATUS, &status) && status.checkpoint_cached)
		add_row(report, path, status.checkpoint_cached, status.checkpoint_held);
	report->unexplained -= MIN(report->unexplained, status.checkpoint_cached);
	/* To go on would only make the daemon open the rest of a tree. */
	return report->unexplained ? 0 : VISIT_ENOUGH;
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
	COUNTER(passthrough, "passthrough", true),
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
	struct ckptfs_ioc_status status = { 0 };
	bool in_mount = ask_mount(args->operands[0], CKPTFS_IOC_STATUS, &status);
	CLEANUP(report_free)
	struct report report = { .visitor = { .root = args->operands[0], .act = describe_one },
				 .json = args_flag(args, "json"),
				 .unexplained = status.cached };
	const struct buf *rows = &report.rows;
	int rc = visit_checkpoints(&report.visitor, err);

	rc = rc == VISIT_ENOUGH ? 0 : rc;
	TRY(buf_check(rows, err));
	if (rc < 0 && !report.visitor.failed)
		return rc;
	if (!in_mount)
		TRY(visit_found_any(&report.visitor, err));
	if (report.json)
		puts("{");
	if (in_mount)
		print_counters(&status, report.json);
	if (report.json)
		printf("  \"checkpoints\": [%s]\n}\n", rows->len ? rows->data : "");
	else if (rows->len)
		printf("%s%s", in_mount ? "\n" : "", rows->data);
	return rc;
}

const struct command command_status = {
	.name = "status",
	.operands = "PATH",
	.summary = "show what is in memory, and a mount's counters",
	.min_operands = 1,
	.max_operands = 1,
	.flags = (const struct flag[]){ { "json", 0, NULL, "print JSON" }, { 0 } },
	.run = run_status,
};
