/*
 * Plain C loops, compiled once for each vector width and chosen at run time. The choice is an
 * ordinary branch: ifunc resolvers would run before the sanitizers have started.
 */
#pragma once

#include <fenv.h>

#include "base/floats.h"
#include "base/util.h"

/* At -O2, GCC makes vector code only of loops whose count is a known multiple of the width. */
#define SIMD_GROUP ((size_t)64)
/* Before a loop of a few vectors: keeps the arrays that it indexes in registers. */
#define SIMD_UNROLL _Pragma("GCC unroll 4")
#define SIMD_INLINE static inline __attribute__((always_inline))

#ifdef __x86_64__
#include <xmmintrin.h>

/* Defines `static void name parameters`, which calls the SIMD_INLINE function `name##_loop`. */
#define SIMD_FUNCTION(name, parameters, arguments)                                                 \
	__attribute__((target("avx512bw,avx512dq,avx512vl"))) static void name##_avx512 parameters \
	{                                                                                          \
		name##_loop arguments;                                                             \
	}                                                                                          \
	__attribute__((target("avx2"))) static void name##_avx2 parameters                         \
	{                                                                                          \
		name##_loop arguments;                                                             \
	}                                                                                          \
	__attribute__((noinline)) static void name##_sse2 parameters                               \
	{                                                                                          \
		name##_loop arguments;                                                             \
	}                                                                                          \
	static void name parameters                                                                \
	{                                                                                          \
		if (SIMD_MAX_BITS >= 512 && __builtin_cpu_supports("avx512bw"))                    \
			name##_avx512 arguments;                                                   \
		else if (SIMD_MAX_BITS >= 256 && __builtin_cpu_supports("avx2"))                   \
			name##_avx2 arguments;                                                     \
		else                                                                               \
			name##_sse2 arguments;                                                     \
	}

/* Tests lower this to reach the narrower code. */
#ifndef SIMD_MAX_BITS
#define SIMD_MAX_BITS 512
#endif

#define MXCSR_DEFAULT 0x1f80U
#define MXCSR_FLAGS 0x3fU

struct float_mode {
	unsigned mxcsr;
};

static inline struct float_mode float_mode_reset(void)
{
	struct float_mode saved = { _mm_getcsr() };

	if ((saved.mxcsr & ~MXCSR_FLAGS) != MXCSR_DEFAULT)
		_mm_setcsr(MXCSR_DEFAULT);
	return saved;
}

static inline void float_mode_restore(const struct float_mode *saved)
{
	if ((saved->mxcsr & ~MXCSR_FLAGS) != MXCSR_DEFAULT)
		_mm_setcsr(saved->mxcsr);
}
#else
#define SIMD_FUNCTION(name, parameters, arguments)            \
	__attribute__((noinline)) static void name parameters \
	{                                                     \
		name##_loop arguments;                        \
	}

struct float_mode {
	fenv_t env;
};

static inline struct float_mode float_mode_reset(void)
{
	struct float_mode saved;

	fegetenv(&saved.env);
	fesetenv(FE_DFL_ENV);
	return saved;
}

static inline void float_mode_restore(const struct float_mode *saved)
{
	fesetenv(&saved->env);
}
#endif

typedef void kernel_fn(void *restrict to, const void *restrict from, size_t count);

/* A kernel's output is seldom in the cache, and the processor's own guesses stop at each page. */
SIMD_INLINE void prefetch_ahead(const char *to, size_t bytes)
{
	for (size_t at = 0; at < bytes; at += 64)
		__builtin_prefetch(as_pointer((uintptr_t)to + at + 2 * KIB), 1);
}

/* Defines a kernel_fn that turns each `in_type x` into `result`. */
#define SIMD_KERNEL(name, in_type, out_type, result)                                             \
	SIMD_INLINE void name##_one(char *to, const char *from, size_t i)                        \
	{                                                                                        \
		in_type x;                                                                       \
		memcpy(&x, from + i * sizeof(x), sizeof(x));                                     \
		out_type y = (result);                                                           \
		memcpy(to + i * sizeof(y), &y, sizeof(y));                                       \
	}                                                                                        \
	SIMD_INLINE void name##_loop(void *restrict to, const void *restrict from, size_t count) \
	{                                                                                        \
		size_t grouped = count & ~(SIMD_GROUP - 1);                                      \
		for (size_t first = 0; first < grouped; first += SIMD_GROUP) {                   \
			prefetch_ahead((char *)to + first * sizeof(out_type),                    \
				       SIMD_GROUP * sizeof(out_type));                           \
			for (size_t i = 0; i < SIMD_GROUP; i++)                                  \
				name##_one(to, from, first + i);                                 \
		}                                                                                \
		for (size_t i = grouped; i < count; i++)                                         \
			name##_one(to, from, i);                                                 \
	}                                                                                        \
	SIMD_FUNCTION(name, (void *restrict to, const void *restrict from, size_t count),        \
		      (to, from, count))

/* Until the scope ends, rounds to nearest, keeps subnormals and traps nothing. */
#define DEFAULT_FLOAT_MODE          \
	CLEANUP(float_mode_restore) \
	__attribute__((unused)) struct float_mode mode_ = float_mode_reset()
