#include "base/error.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>

static bool continues_character(char byte)
{
	return (byte & 0xc0) == 0x80;
}

static void set_message(struct ckptfs_error *err, const struct buf *raw)
{
	CLEANUP(buf_free) struct buf text = { 0 };
	size_t head = sizeof(err->message) / 2 - 8, tail;

	buf_add_printable(&text, raw->data, raw->len);
	if (raw->failed || text.failed) {
		snprintf(err->message, sizeof(err->message), "%s", strerror(err->code));
		return;
	}
	if (text.len < sizeof(err->message)) {
		memcpy(err->message, text.data, text.len + 1);
		return;
	}
	tail = text.len - head;
	while (continues_character(text.data[head]))
		head--;
	while (continues_character(text.data[tail]))
		tail++;
	snprintf(err->message, sizeof(err->message), "%.*s...%s", (int)head, text.data,
		 text.data + tail);
}

void error_format(struct ckptfs_error *err, int code, const char *format, ...)
{
	CLEANUP(buf_free) struct buf raw = { 0 };
	va_list args;

	if (!err)
		return;
	va_start(args, format);
	buf_vprintf(&raw, format, args);
	va_end(args);
	err->code = code;
	err->request = -1;
	set_message(err, &raw);
}

void error_format_prefix(struct ckptfs_error *err, const char *format, ...)
{
	CLEANUP(buf_free) struct buf raw = { 0 };
	va_list args;

	if (!err)
		return;
	va_start(args, format);
	buf_vprintf(&raw, format, args);
	va_end(args);
	buf_printf(&raw, ": %s", err->message);
	set_message(err, &raw);
}

void first_error_note(struct first_error *first, int rc, const struct ckptfs_error *error)
{
	int none = 0;

	if (rc < 0 && atomic_compare_exchange_strong(&first->rc, &none, rc))
		first->error = *error;
}

int first_error_result(const struct first_error *first, struct ckptfs_error *err)
{
	if (first->rc < 0 && err)
		*err = first->error;
	return first->rc;
}
