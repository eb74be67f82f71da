/* How much memory this process can still use, and where. */
#pragma once

#include "base/util.h"

#define HUGE_PAGE (2 * MIB)

struct memory_status {
	uint64_t total;	    /* the machine's, or the tightest cgroup limit */
	uint64_t available; /* of that; page cache that can be dropped counts as available */
};

struct memory_status memory_status(void);

/*
 * Memory for large direct reads and writes; free() it. It lies in huge pages where it can, since a
 * request over small ones has hundreds of segments, which costs some disks a third of their speed.
 */
void *alloc_for_io(size_t size);

/* The NUMA node nearest to a device such as "0000:3b:00.0", or -1. */
int memory_node_of_pci_device(const char *bus_id);
