#include "base/memory.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>

DEFINE_CLEANUP(FILE, fclose)

/* The number after `key` at the start of a line of folder/name, or `otherwise`. */
static uint64_t read_number(const char *folder, const char *name, const char *key,
			    uint64_t otherwise)
{
	CLEANUP(fclosep) FILE *file = NULL;
	char path[PATH_MAX + 64], line[256];

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	file = fopen(path, "re");
	while (file && fgets(line, sizeof(line), file)) {
		if (!strncmp(line, key, strlen(key))) {
			char *end;
			uint64_t value = strtoull(line + strlen(key), &end, 10);

			return end > line + strlen(key) ? value : otherwise;
		}
	}
	return otherwise;
}

struct cgroup_version {
	const char *marker; /* in /proc/self/cgroup, before the path */
	const char *root, *limit, *usage, *active_file, *inactive_file;
};

static const struct cgroup_version versions[] = {
	{ "0::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file ",
	  "inactive_file " },
	{ ":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
	  "total_active_file ", "total_inactive_file " },
};

/* Applies the limit of a cgroup and of each above it. In a container only the root exists. */
static void apply_limits(struct memory_status *status, const struct cgroup_version *version,
			 const char *group)
{
	char folder[PATH_MAX];

	snprintf(folder, sizeof(folder), "%s%.*s", version->root, (int)strcspn(group, "\n"), group);
	for (; strlen(folder) >= strlen(version->root); *strrchr(folder, '/') = '\0') {
		uint64_t limit = read_number(folder, version->limit, "", UINT64_MAX), used, files;

		if (limit >= INT64_MAX / 2)
			continue;
		used = read_number(folder, version->usage, "", 0);
		files = read_number(folder, "memory.stat", version->active_file, 0) +
			read_number(folder, "memory.stat", version->inactive_file, 0);
		used -= MIN(files, used);
		status->total = MIN(status->total, limit);
		status->available = MIN(status->available, limit - MIN(used, limit));
	}
}

/* A node's lines begin with its number. */
static uint64_t node_bytes(const char *folder, const char *field)
{
	char key[64];

	snprintf(key, sizeof(key), "Node %s %s:", basename(folder) + strlen("node"), field);
	return read_number(folder, "meminfo", key, 0) * KIB;
}

/* Memory with no processor of its own is a device's: the kernel counts a GH200's GPU memory so. */
static void leave_out_devices(struct memory_status *status)
{
	CLEANUP(globfree) glob_t nodes = { 0 };

	glob("/sys/devices/system/node/node[0-9]*", GLOB_NOSORT, NULL, &nodes);
	for (size_t i = 0; i < nodes.gl_pathc; i++) {
		const char *node = nodes.gl_pathv[i];
		uint64_t total, available;

		if (read_number(node, "cpulist", "", UINT64_MAX) != UINT64_MAX)
			continue;
		total = node_bytes(node, "MemTotal");
		available = node_bytes(node, "MemFree") + node_bytes(node, "Active(file)") +
			    node_bytes(node, "Inactive(file)");
		status->total -= MIN(status->total, total);
		status->available -= MIN(status->available, available);
	}
}

struct memory_status memory_status(void)
{
	CLEANUP(fclosep) FILE *groups = fopen("/proc/self/cgroup", "re");
	uint64_t total = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
	struct memory_status status = {
		total, read_number("/proc", "meminfo", "MemAvailable:", total / KIB) * KIB
	};
	char line[PATH_MAX];

	leave_out_devices(&status);
	while (groups && fgets(line, sizeof(line), groups)) {
		for (size_t i = 0; i < COUNT_OF(versions); i++) {
			const char *marker = strstr(line, versions[i].marker);

			if (marker)
				apply_limits(&status, &versions[i],
					     marker + strlen(versions[i].marker));
		}
	}
	return status;
}

void *alloc_for_io(size_t size)
{
	void *data = aligned_alloc(HUGE_PAGE, round_up(size, HUGE_PAGE));

	if (data)
		madvise(data, round_down(size, HUGE_PAGE), MADV_HUGEPAGE);
	return data;
}

int memory_node_of_pci_device(const char *bus_id)
{
	char name[64];
	uint64_t node;

	snprintf(name, sizeof(name), "%s/numa_node", bus_id);
	node = read_number("/sys/bus/pci/devices", name, "", UINT64_MAX);
	return node <= INT_MAX ? (int)node : -1;
}
