/* How much memory this process can still use, and where. */
#pragma once

#include <stdint.h>

struct memory_status {
	uint64_t total;	    /* the machine's, or the tightest cgroup limit */
	uint64_t available; /* of that; page cache that can be dropped counts as available */
};

struct memory_status memory_status(void);

/* The NUMA node nearest to a device such as "0000:3b:00.0", or -1. */
int memory_node_of_pci_device(const char *bus_id);
