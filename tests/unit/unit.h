/* The unit tests. Each file defines one Check suite, and they are all linked into one program. */
#pragma once

#include <check.h>

#include "base/error.h"

/* UNIT_SUITE(name) { tcase_add_test(tests, ...); } adds a suite to the program. */
#define UNIT_SUITE(name)                                               \
	static void add_##name(TCase *tests);                          \
	__attribute__((constructor)) static void register_##name(void) \
	{                                                              \
		unit_register(#name, add_##name);                      \
	}                                                              \
	static void add_##name(TCase *tests)

void unit_register(const char *name, void (*add)(TCase *tests));

/* These expect the call to report into a `struct ckptfs_error err` that is in scope. */
#define assert_ok(call)                                                    \
	do {                                                               \
		if ((call) < 0)                                            \
			ck_abort_msg("%s failed: %s", #call, err.message); \
	} while (0)

#define assert_fails(call, code, text)                                                   \
	do {                                                                             \
		ck_assert_int_eq(call, -(code));                                         \
		ck_assert_msg(strstr(err.message, text), "unexpected: %s", err.message); \
	} while (0)

/* A seeded generator: a number below `bound`, or any if that is 0. */
uint64_t unit_random(uint64_t *state, uint64_t bound);

/* A path in a folder that is removed after the run, different in each test. Free it. */
char *unit_temp_path(const char *name);
