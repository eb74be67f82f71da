/* The calls that the back end of every service has. */
#pragma once

#include "store/net/cached.h"
#include "store/net/fetch.h"
#include "store/net/lookup.h"
#include "store/net/probe.h"

/* clang-format off */
#define REMOTE_CALLS \
	.gap = REMOTE_GAP, .is_far = true, .stat = remote_stat, .list = remote_list, \
	.expect_files = remote_expect_files, .find = remote_find, .recheck = remote_recheck, \
	.open = remote_open, .read = remote_read, .peek = remote_peek, .expect = remote_expect
/* clang-format on */
