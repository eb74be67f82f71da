/*
 * The CRC-32 of each stretch of a file that has been read whole, so that whoever copies a file can
 * check a zip's CRCs afterwards without reading it again. Any thread may use a log.
 */
#pragma once

#include "store/source.h"

#define CRC_STRETCH (16 * KIB)

struct crc_log;

/* NULL when out of memory; free() releases it. */
struct crc_log *crc_log_new(uint64_t file_size);

/* These two take a NULL `log` too. This one is told of bytes that were read from `offset`. */
void crc_log_note(struct crc_log *log, uint64_t offset, const void *data, uint64_t len);
/* The CRC of a range of a source that begins at `base` in the file. Reads what the log lacks. */
int crc_log_sum(const struct crc_log *log, uint64_t base, const struct source *source,
		uint64_t offset, uint64_t len, uint32_t *crc, struct ckptfs_error *err);
