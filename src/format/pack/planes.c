#include "format/pack/planes.h"

#include <zstd.h>

#include "base/simd.h"

#define MAX_WIDTH 4
/* A plane is coded only if that saves this fraction of it: decoding is not free. */
#define WORTH_DECODING 32

struct planes {
	_Alignas(64) uint8_t split[PACK_FRAME_SIZE];
	uint8_t stored[2 * PACK_FRAME_SIZE]; /* zstd wants room for a plane that grows */
	ZSTD_CCtx *encoder;
	ZSTD_DCtx *decoder;
};

struct planes *planes_new(void)
{
	struct planes *planes = aligned_alloc(_Alignof(struct planes), sizeof(*planes));

	if (planes) {
		planes->encoder = NULL;
		planes->decoder = NULL;
	}
	return planes;
}

void planes_free(struct planes *planes)
{
	if (!planes)
		return;
	ZSTD_freeCCtx(planes->encoder);
	ZSTD_freeDCtx(planes->decoder);
	free(planes);
}

/* Each count is a multiple of SIMD_GROUP already; the mask tells the compiler so. */
SIMD_INLINE void split2_loop(uint8_t *restrict p0, uint8_t *restrict p1,
			     const uint16_t *restrict words, size_t count)
{
	count &= ~(SIMD_GROUP - 1);
	for (size_t i = 0; i < count; i++) {
		p0[i] = words[i] << 1 | words[i] >> 15;
		p1[i] = words[i] >> 7;
	}
}

SIMD_INLINE void split4_loop(uint8_t *restrict p0, uint8_t *restrict p1, uint8_t *restrict p2,
			     uint8_t *restrict p3, const uint32_t *restrict words, size_t count)
{
	count &= ~(SIMD_GROUP - 1);
	for (size_t i = 0; i < count; i++) {
		p0[i] = words[i] << 1 | words[i] >> 31;
		p1[i] = words[i] >> 7;
		p2[i] = words[i] >> 15;
		p3[i] = words[i] >> 23;
	}
}

SIMD_INLINE void join2_loop(uint16_t *restrict words, const uint8_t *const *planes, size_t count)
{
	const uint8_t *p0 = planes[0], *p1 = planes[1];

	count &= ~(SIMD_GROUP - 1);
	for (size_t i = 0; i < count; i++)
		words[i] = p0[i] << 15 | p1[i] << 7 | p0[i] >> 1;
}

SIMD_INLINE void join4_loop(uint32_t *restrict words, const uint8_t *const *planes, size_t count)
{
	const uint8_t *p0 = planes[0], *p1 = planes[1], *p2 = planes[2], *p3 = planes[3];

	count &= ~(SIMD_GROUP - 1);
	for (size_t i = 0; i < count; i++) {
		uint16_t low = p1[i] << 8 | p0[i], high = p3[i] << 8 | p2[i];
		uint32_t word = (uint32_t)high << 16 | low;

		words[i] = word >> 1 | word << 31;
	}
}

SIMD_FUNCTION(split2,
	      (uint8_t *restrict p0, uint8_t *restrict p1, const void *restrict words,
	       size_t count),
	      (p0, p1, words, count))
SIMD_FUNCTION(split4,
	      (uint8_t *restrict p0, uint8_t *restrict p1, uint8_t *restrict p2,
	       uint8_t *restrict p3, const void *restrict words, size_t count),
	      (p0, p1, p2, p3, words, count))
SIMD_FUNCTION(join2, (void *restrict words, const uint8_t *const *planes, size_t count),
	      (words, planes, count))
SIMD_FUNCTION(join4, (void *restrict words, const uint8_t *const *planes, size_t count),
	      (words, planes, count))

/* Matches in exponents cost more bits and time than they save, so all but long runs are off. */
static ZSTD_CCtx *new_encoder(void)
{
	ZSTD_CCtx *encoder = ZSTD_createCCtx();

	if (encoder) {
		ZSTD_CCtx_setParameter(encoder, ZSTD_c_compressionLevel, 1);
		ZSTD_CCtx_setParameter(encoder, ZSTD_c_strategy, ZSTD_fast);
		ZSTD_CCtx_setParameter(encoder, ZSTD_c_minMatch, 7);
		ZSTD_CCtx_setParameter(encoder, ZSTD_c_hashLog, 6);
	}
	return encoder;
}

static size_t head_size(unsigned width)
{
	return 1 + width * sizeof(uint16_t);
}

int planes_encode(struct planes *planes, const uint8_t *data, size_t size, unsigned width,
		  const uint8_t **stored)
{
	size_t count = size / width, len = head_size(width);
	uint8_t *to = planes->split;
	const uint8_t *plane = width == 1 ? data : to;

	if (!planes->encoder && !(planes->encoder = new_encoder()))
		return -ENOMEM;
	if (width == 2)
		split2(to, to + count, data, count);
	else if (width == 4)
		split4(to, to + count, to + 2 * count, to + 3 * count, data, count);
	planes->stored[0] = width;
	for (unsigned p = 0; p < width; p++, plane += count) {
		size_t coded = ZSTD_compress2(planes->encoder, planes->stored + len,
					      sizeof(planes->stored) - len, plane, count);

		if (ZSTD_isError(coded))
			return -ENOMEM;
		if (coded > count - count / WORTH_DECODING) {
			coded = count;
			memcpy(planes->stored + len, plane, count);
		}
		memcpy(planes->stored + head_size(p), &(uint16_t){ coded }, sizeof(uint16_t));
		len += coded;
	}
	*stored = len < size ? planes->stored : data;
	return (int)MIN(len, size);
}

int planes_decode(struct planes *planes, const uint8_t *stored, size_t len, uint8_t *data,
		  size_t size)
{
	unsigned width = stored[0];
	size_t at = head_size(width), count;
	const uint8_t *from[MAX_WIDTH];

	if ((width != 1 && width != 2 && width != MAX_WIDTH) || at > len)
		return -EBADMSG;
	if (!planes->decoder && !(planes->decoder = ZSTD_createDCtx()))
		return -ENOMEM;
	count = size / width;
	for (unsigned p = 0; p < width; p++) {
		uint8_t *to = width == 1 ? data : planes->split + p * count;
		uint16_t coded;

		memcpy(&coded, stored + head_size(p), sizeof(coded));
		if (coded > len - at || coded > count)
			return -EBADMSG;
		from[p] = coded == count ? stored + at : to;
		if (coded < count &&
		    ZSTD_decompressDCtx(planes->decoder, to, count, stored + at, coded) != count)
			return -EBADMSG;
		at += coded;
	}
	if (at != len)
		return -EBADMSG;
	if (width == 2)
		join2(data, from, count);
	else if (width == 4)
		join4(data, from, count);
	return 0;
}
