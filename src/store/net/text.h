/* The small texts of the web: URLs and times. */
#pragma once

#include "base/buf.h"

/* Appends text with %XX for all but letters, digits, "-._~" and the characters in `plain`. */
void url_encode(struct buf *out, const char *text, const char *plain);
/* In place. False if it would hold a NUL. */
bool url_decode(char *text, bool plus_is_space);
/* The length of "SCHEME://HOST:PORT". */
size_t url_origin_len(const char *url);

/* Seconds since 1970 from "2024-05-06T07:08:09Z", with any fraction or zone; 0 if it is none. */
int64_t parse_iso_time(const char *text);
