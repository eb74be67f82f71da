/*
 * A CRC is linear: that of A then B is that of B, plus that of A carried past as many zeros as B
 * has bytes. All stretches have one length, so the carry is one fixed matrix of bits.
 */
#include "store/crc_log.h"

#include <libdeflate.h>
#include <stdatomic.h>

#define READ_SIZE (256 * KIB)

struct crc_log {
	uint64_t count;
	_Atomic uint32_t sums[]; /* 0 where unknown */
};

static uint32_t carries[32]; /* of each bit */

static void find_carries(void)
{
	static const uint8_t zeros[CRC_STRETCH];

	for (size_t bit = 0; bit < COUNT_OF(carries); bit++)
		carries[bit] = libdeflate_crc32(1U << bit, zeros, CRC_STRETCH) ^
			       libdeflate_crc32(0, zeros, CRC_STRETCH);
}

static uint32_t append(uint32_t crc, uint32_t next)
{
	for (size_t bit = 0; bit < COUNT_OF(carries); bit++)
		next ^= carries[bit] & -(crc >> bit & 1);
	return next;
}

struct crc_log *crc_log_new(uint64_t file_size)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct crc_log *log =
		calloc(1, sizeof(*log) + file_size / CRC_STRETCH * sizeof(*log->sums));

	pthread_once(&once, find_carries);
	if (log)
		log->count = file_size / CRC_STRETCH;
	return log;
}

void crc_log_note(struct crc_log *log, uint64_t offset, const void *data, uint64_t len)
{
	for (uint64_t i = div_up(offset, CRC_STRETCH);
	     log && i < MIN((offset + len) / CRC_STRETCH, log->count); i++)
		atomic_store_explicit(
			&log->sums[i],
			libdeflate_crc32(0, (const char *)data + (i * CRC_STRETCH - offset),
					 CRC_STRETCH),
			memory_order_relaxed); /* it is read only once the writers were joined */
}

/* Of a stretch that begins at `at` and ends by `end`, or 0. */
static uint32_t known(const struct crc_log *log, uint64_t at, uint64_t end)
{
	return log && at % CRC_STRETCH == 0 && at + CRC_STRETCH <= end &&
			       at / CRC_STRETCH < log->count ?
		       log->sums[at / CRC_STRETCH] :
		       0;
}

int crc_log_sum(const struct crc_log *log, uint64_t base, const struct source *source,
		uint64_t offset, uint64_t len, uint32_t *crc, struct ckptfs_error *err)
{
	AUTO_FREE void *bytes = malloc(MIN(len, READ_SIZE) + 1);
	uint64_t end = base + offset + len;

	if (!bytes)
		return error_no_memory(err);
	*crc = 0;
	for (uint64_t at = base + offset, next; at < end; at = next) {
		uint64_t limit = MIN(end, round_down(at + READ_SIZE, CRC_STRETCH));

		next = MIN(end, round_down(at + CRC_STRETCH, CRC_STRETCH));
		if (known(log, at, end)) {
			*crc = append(*crc, known(log, at, end));
			continue;
		}
		while (next < limit && !known(log, next, end))
			next = MIN(next + CRC_STRETCH, limit);
		TRY(source_read(source, bytes, next - at, at - base, err));
		*crc = libdeflate_crc32(*crc, bytes, next - at);
	}
	return 0;
}
