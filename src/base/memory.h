/* How much memory this process can still use. */
#pragma once

#include <stdint.h>

struct memory_status {
	uint64_t total;	    /* the machine's, or the tightest cgroup limit */
	uint64_t available; /* of that; page cache that can be dropped counts as available */
};

struct memory_status memory_status(void);
