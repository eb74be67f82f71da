/* For headers that both the C compiler and nvcc compile, so that host and device share one logic.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define PORTABLE static __device__ __forceinline__
/* Before a loop of a constant count: keeps the arrays that it indexes in registers. */
#define PORTABLE_UNROLL _Pragma("unroll")
#define count_ones(bits) __popc(bits)
#define lowest_one(bits) (__ffs(bits) - 1)
/* Other threads may be setting other bits of the word. */
#define set_bits(word, bits) atomicOr(word, bits)
#else
#define PORTABLE static inline __attribute__((always_inline))
#define PORTABLE_UNROLL
#define count_ones(bits) __builtin_popcount(bits)
#define lowest_one(bits) __builtin_ctz(bits)
#define set_bits(word, bits) (*(word) |= (bits))
#endif

/* For aligned words in a buffer of bytes. */
typedef uint16_t __attribute__((may_alias)) word16;
typedef uint32_t __attribute__((may_alias)) word32;
typedef uint64_t __attribute__((may_alias)) word64;
