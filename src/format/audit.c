#include "format/audit.h"

#include "format/faults.h"
#include "store/crc_log.h"

int audit_watch(struct catalog *catalog, struct ckptfs_error *err)
{
	for (size_t i = 0; format_of(catalog)->has_crcs && i < catalog->files.count; i++) {
		struct file *file = &catalog->files.items[i]->file;

		file->crc_log = crc_log_new(file->id.size);
		if (!file->crc_log)
			return error_no_memory(err);
	}
	return 0;
}

int audit_run(struct audit *audit, struct ckptfs_error *err)
{
	const struct format *format = format_of(audit->catalog);
	int rc;

	/* Any other checksums are checked as their bytes are read. */
	if (!format->verify || !(format->has_crcs || audit->damaged))
		return 0;
	rc = format->verify(audit, err);
	/* A change of a file is the better explanation of any failure. */
	TRY(catalog_check(audit->catalog, err));
	return rc;
}

int audit_report(struct audit *audit, int rc, const struct ckptfs_error *err)
{
	if (!is_bad_content(rc) || !audit->damaged)
		return rc;
	audit->damaged(audit, err);
	return 0;
}
