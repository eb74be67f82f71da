/* Output that a command has gathered in a buffer. */
#pragma once

#include <stdio.h>

#include "base/buf.h"

static inline int cli_print(const struct buf *text, struct ckptfs_error *err)
{
	TRY(buf_check(text, err));
	if (text->len && fwrite(text->data, 1, text->len, stdout) < text->len)
		return error_set(err, errno, "standard output: %m");
	return 0;
}
