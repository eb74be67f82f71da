/*
 * Rows go through memcpy or convert(). Anything else, such as a transposed or channels_last tensor,
 * is gathered into a tile that fits the first-level cache and written out from there as rows, so
 * that each cache line on either side is touched once.
 */
#include "sink/host.h"

#include "base/simd.h"

#define CACHE_LINE 64
#define MAX_CELL 16
#define SHORT_ROW 16   /* up to this, calling memcpy costs more than the copy */
#define LONG_ROW 2048  /* from this on, memcpy is `rep movsb` */
#define TILE_WIDTH 128 /* cells along the destination */
#define TILE_DEPTH 64  /* bytes along the source */
#define VECTOR_SIZE 16 /* what every x86-64 and Arm processor has */
#define ALWAYS_INLINE inline __attribute__((always_inline))

#ifdef __x86_64__
#define IS_AMD __builtin_cpu_is("amd")
#else
#define IS_AMD false
#endif

typedef uint8_t bytes16 __attribute__((vector_size(VECTOR_SIZE)));

/*
 * AMD's `rep movsb` is slower than a loop that prefetches, and eight times so where the destination
 * lies a few bytes further into its page than the source, as NumPy's arrays do beside a pack's.
 */
static void copy_bytes_of_row(uint8_t *to, const uint8_t *from, uint64_t bytes)
{
	uint64_t looped = bytes >= LONG_ROW && IS_AMD ? round_down(bytes, CACHE_LINE) : 0;

	for (uint64_t at = 0; at < looped; at += CACHE_LINE) {
		prefetch_ahead((const char *)to + at, CACHE_LINE);
		memcpy(to + at, from + at, CACHE_LINE);
	}
	memcpy(to + looped, from + looped, bytes - looped);
}

static void copy_row(const struct copy *copy, void *to, const void *from, uint64_t cells)
{
	if (conversion_is_copy(copy->how))
		copy_bytes_of_row(to, from, cells * copy->from_size);
	else
		convert(copy->how, to, from, cells);
}

/* Expands to a call of `function` in which the cell size is a constant, for the usual sizes. */
#define WITH_CELL_SIZE(size, function, ...)          \
	do {                                         \
		switch (size) {                      \
		case 1:                              \
			function(1, __VA_ARGS__);    \
			break;                       \
		case 2:                              \
			function(2, __VA_ARGS__);    \
			break;                       \
		case 4:                              \
			function(4, __VA_ARGS__);    \
			break;                       \
		case 8:                              \
			function(8, __VA_ARGS__);    \
			break;                       \
		default:                             \
			function(size, __VA_ARGS__); \
		}                                    \
	} while (0)

static ALWAYS_INLINE void move_cells(size_t size, uint8_t *to, uint64_t to_stride,
				     const uint8_t *from, uint64_t from_stride, uint64_t count)
{
	for (uint64_t i = 0; i < count; i++)
		memcpy(to + i * to_stride, from + i * from_stride, size);
}

/* Byte `i` of two vectors interleaved cell by cell, counting the second's bytes from 16. */
#define ZIP_BYTE(size, i) ((i) / (2 * (size)) * (size) + (i) % (size) + (i) / (size) % 2 * 16)
#define ZIP_FOUR(size, i) \
	ZIP_BYTE(size, i), ZIP_BYTE(size, (i) + 1), ZIP_BYTE(size, (i) + 2), ZIP_BYTE(size, (i) + 3)
#define ZIP_AS(size, a, b, i)                                                     \
	__builtin_shufflevector(a, b, ZIP_FOUR(size, i), ZIP_FOUR(size, (i) + 4), \
				ZIP_FOUR(size, (i) + 8), ZIP_FOUR(size, (i) + 12))
#define ZIP(size, a, b, i)                  \
	((size) == 1 ? ZIP_AS(1, a, b, i) : \
	 (size) == 2 ? ZIP_AS(2, a, b, i) : \
	 (size) == 4 ? ZIP_AS(4, a, b, i) : \
		       ZIP_AS(8, a, b, i))

/* Transposes a square of n vectors of n cells by log2(n) perfect shuffles. */
static ALWAYS_INLINE void transpose_square(size_t size, uint8_t *to, uint64_t to_pitch,
					   const uint8_t *from, uint64_t from_pitch)
{
	const size_t n = VECTOR_SIZE / size;
	bytes16 rows[VECTOR_SIZE], next[VECTOR_SIZE];

#pragma GCC unroll 16
	for (size_t i = 0; i < n; i++)
		memcpy(&rows[i], from + i * from_pitch, VECTOR_SIZE);
#pragma GCC unroll 4
	for (int round = 0; round < __builtin_ctzl(n); round++) {
#pragma GCC unroll 8
		for (size_t i = 0; i < n / 2; i++) {
			next[2 * i] = ZIP(size, rows[i], rows[i + n / 2], 0);
			next[2 * i + 1] = ZIP(size, rows[i], rows[i + n / 2], 16);
		}
#pragma GCC unroll 16
		for (size_t i = 0; i < n; i++)
			rows[i] = next[i];
	}
#pragma GCC unroll 16
	for (size_t i = 0; i < n; i++)
		memcpy(to + i * to_pitch, &rows[i], VECTOR_SIZE);
}

/* Fills `down.count` dense rows of `across.count` cells. */
static ALWAYS_INLINE void gather(size_t size, uint8_t *tile, const uint8_t *from,
				 struct copy_dim down, struct copy_dim across)
{
	uint64_t pitch = across.count * size, rows = 0, columns = 0;

	if (__builtin_constant_p(size) && down.from == size) {
		const size_t n = VECTOR_SIZE / size;

		rows = round_down(down.count, n);
		columns = round_down(across.count, n);
		for (uint64_t x = 0; x < columns; x += n)
			for (uint64_t y = 0; y < rows; y += n)
				transpose_square(size, tile + y * pitch + x * size, pitch,
						 from + x * across.from + y * size, across.from);
	}
	for (uint64_t y = 0; y < down.count; y++) {
		uint64_t x = y < rows ? columns : 0;

		move_cells(size, tile + y * pitch + x * size, size,
			   from + y * down.from + x * across.from, across.from, across.count - x);
	}
}

static void copy_tile(const struct copy *copy, uint8_t *to, const uint8_t *from,
		      struct copy_dim down, struct copy_dim across)
{
	uint8_t tile[TILE_WIDTH * TILE_DEPTH], converted[TILE_WIDTH * MAX_CELL];

	WITH_CELL_SIZE(copy->from_size, gather, tile, from, down, across);
	if (across.to == copy->to_size && down.to == across.count * across.to) {
		copy_row(copy, to, tile, down.count * across.count);
		return;
	}
	for (uint64_t y = 0; y < down.count; y++, to += down.to) {
		const uint8_t *row = tile + y * across.count * copy->from_size;

		if (across.to == copy->to_size) {
			copy_row(copy, to, row, across.count);
		} else {
			copy_row(copy, converted, row, across.count);
			WITH_CELL_SIZE(copy->to_size, move_cells, to, across.to, converted,
				       copy->to_size, across.count);
		}
	}
}

static void copy_plane(const struct copy *copy, const struct copy_walk *at, struct copy_dim down,
		       struct copy_dim across)
{
	uint64_t depth = TILE_DEPTH / copy->from_size;

	for (uint64_t y = 0; y < down.count; y += depth) {
		for (uint64_t x = 0; x < across.count; x += TILE_WIDTH) {
			struct copy_dim rows = down, columns = across;

			rows.count = MIN(depth, down.count - y);
			columns.count = MIN(TILE_WIDTH, across.count - x);
			copy_tile(copy, as_pointer(at->to + y * down.to + x * across.to),
				  as_pointer(at->from + y * down.from + x * across.from), rows,
				  columns);
		}
	}
}

/* Moves each row as two pieces of `size` bytes that may overlap. */
static ALWAYS_INLINE void move_short_rows(size_t size, const struct copy_walk *at,
					  struct copy_dim down, uint64_t width)
{
	uint8_t *to = as_pointer(at->to);
	const uint8_t *from = as_pointer(at->from);

	for (uint64_t y = 0; y < down.count; y++, to += down.to, from += down.from) {
		memcpy(to, from, size);
		memcpy(to + width - size, from + width - size, size);
	}
}

static void copy_rows(struct copy *copy, struct copy_walk *at)
{
	uint64_t cells = copy_take_row(copy), width = cells * copy->from_size;

	if (conversion_is_copy(copy->how) && width <= SHORT_ROW) {
		struct copy_dim down = copy_take_dim(copy, copy->ndim - 1);
		size_t size = width > 8 ? 8 : width > 4 ? 4 : width > 2 ? 2 : 1;

		do
			WITH_CELL_SIZE(size, move_short_rows, at, down, width);
		while (copy_step(copy, at));
		return;
	}
	do
		copy_row(copy, as_pointer(at->to), as_pointer(at->from), cells);
	while (copy_step(copy, at));
}

/* The dimension along which the source's cells lie closest, or -1. */
static int densest_in_source(const struct copy *copy)
{
	int best = copy->ndim - 1;

	for (int d = 0; d < copy->ndim; d++)
		if (copy->dims[d].from < copy->dims[best].from)
			best = d;
	return best;
}

void host_copy(struct copy *copy)
{
	struct copy_walk at = { .from = copy->from, .to = copy->to };

	copy_simplify(copy, BY_DESTINATION);
	if (copy->length) {
		uint8_t cell[MAX_CELL];

		copy_row(copy, cell, as_pointer(copy->from), 1);
		memcpy(as_pointer(copy->to), cell + copy->skip, copy->length);
	} else if (copy_has_rows(copy)) {
		copy_rows(copy, &at);
	} else {
		struct copy_dim across = copy_take_dim(copy, copy->ndim - 1);
		struct copy_dim down = copy_take_dim(copy, densest_in_source(copy));

		do
			copy_plane(copy, &at, down, across);
		while (copy_step(copy, &at));
	}
}

bool host_is_whole_frame(const struct copy *copy)
{
	return copy->ndim == 1 && copy_has_rows(copy) && copy_bytes(copy) == FRAME_SIZE &&
	       copy->to % FRAME_ALIGN == 0;
}

void host_decode(struct host_frame *decoded, const struct frame *frame, struct copy *copy)
{
	bool is_plain = !frame->coded && !frame->changes_length;

	if (!is_plain && host_is_whole_frame(copy) && conversion_is_copy(copy->how)) {
		frame_decode(frame, as_pointer(copy->to));
		return;
	}
	if (!is_plain && decoded->frame != frame) {
		frame_decode(frame, decoded->data);
		decoded->frame = frame;
	}
	copy->from += (uintptr_t)(is_plain ? frame->data : decoded->data);
	host_copy(copy);
}
