/* A check of what reading every tensor does not check, such as a zip's CRCs. */
#pragma once

#include "base/workers.h"
#include "format/reader.h"

struct audit {
	const struct catalog *catalog;
	struct workers *workers;
	unsigned width;
	const struct progress *progress;
	/*
	 * Takes each fault, from any thread. Without it the first fault is the result, and what the
	 * catalog does not show is left out.
	 */
	void (*damaged)(struct audit *audit, const struct ckptfs_error *fault);
	atomic_bool found_bare; /* some bytes have no checksum */
};

/* Call it before the catalog is read, so that audit_run() need not read the same again. */
int audit_watch(struct catalog *catalog, struct ckptfs_error *err);
int audit_run(struct audit *audit, struct ckptfs_error *err);

/* For a format: hands on the failure in `err` if it is damage. Yields `rc` unless it is taken. */
int audit_report(struct audit *audit, int rc, const struct ckptfs_error *err);
