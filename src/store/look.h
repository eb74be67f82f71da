/* How long what a server has said may be believed. */
#pragma once

#include "base/util.h"

/*
 * What a server has said of folders and versions holds for a second. Within the scope of
 * ONE_LOOK, it holds if it was said since the scope began, so nothing is old or asked twice.
 */
#define ONE_LOOK SAME_LOOK(now_ns())
/* The same for a thread that helps another, given that one's look_horizon(). */
#define SAME_LOOK(horizon) \
	CLEANUP(look_end) __attribute__((unused)) uint64_t look_ = look_begin(horizon)
uint64_t look_begin(uint64_t horizon);
void look_end(const uint64_t *outer);
/* The time (now_ns) since which answers hold for this thread. */
uint64_t look_horizon(void);
/* For after this process has written to a server: no earlier answer holds. */
void look_afresh(void);
