/*
 * Growing text or bytes, always followed by a NUL once anything was added. Zero is an empty
 * buffer. Running out of memory is remembered, so one buf_check() after many appends is enough.
 */
#pragma once

#include <stdarg.h>

#include "base/util.h"

struct buf {
	char *data;
	size_t len, capacity;
	bool failed;
};

/* Appends `len` bytes for the caller to fill; NULL when out of memory. */
char *buf_extend(struct buf *buf, size_t len);
void buf_add(struct buf *buf, const void *data, size_t len);
void buf_puts(struct buf *buf, const char *text);
void buf_printf(struct buf *buf, const char *format, ...) PRINTF_LIKE(2, 3);
void buf_vprintf(struct buf *buf, const char *format, va_list args) PRINTF_LIKE(2, 0);
/* A quoted JSON string. Bytes that are not UTF-8 become U+FFFD. */
void buf_add_json(struct buf *buf, const char *text, size_t len);
/* Text that is safe on a terminal: control characters and broken UTF-8 become \xNN. */
void buf_add_printable(struct buf *buf, const char *text, size_t len);
void buf_free(struct buf *buf);

/* The length of the well-formed UTF-8 character at `text`, or 0. */
size_t utf8_char_len(const char *text, size_t len);
bool utf8_is_valid(const char *text, size_t len);
/* The code of a character of that length if it is a control character, else -1. */
int utf8_control(const char *text, size_t char_len);

/* "812 B", "4.20 MB", "16.1 GB". Use as human_size(n).text. */
struct human_size {
	char text[16];
} human_size(uint64_t bytes);
