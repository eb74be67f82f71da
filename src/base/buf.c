#include "base/buf.h"

#include <stdio.h>

static bool reserve(struct buf *buf, size_t len)
{
	size_t capacity;
	char *data;

	if (buf->failed || len < buf->capacity - buf->len)
		return !buf->failed;
	capacity = MAX(MAX(buf->capacity * 2, 128), buf->len + len + 1);
	data = len < SIZE_MAX / 4 ? realloc(buf->data, capacity) : NULL;
	if (!data) {
		buf->failed = true;
		return false;
	}
	buf->data = data;
	buf->capacity = capacity;
	return true;
}

char *buf_extend(struct buf *buf, size_t len)
{
	if (!reserve(buf, len))
		return NULL;
	buf->len += len;
	buf->data[buf->len] = '\0';
	return buf->data + buf->len - len;
}

void buf_add(struct buf *buf, const void *data, size_t len)
{
	char *to = buf_extend(buf, len);

	if (to && len)
		memcpy(to, data, len);
}

void buf_puts(struct buf *buf, const char *text)
{
	buf_add(buf, text, strlen(text));
}

void buf_vprintf(struct buf *buf, const char *format, va_list args)
{
	int saved = errno; /* for %m */

	for (size_t needed = 0; reserve(buf, needed);) {
		size_t room = buf->capacity - buf->len;
		va_list copy;
		int len;

		va_copy(copy, args);
		errno = saved;
		len = vsnprintf(buf->data + buf->len, room, format, copy);
		va_end(copy);
		needed = (size_t)len;
		if (needed < room) {
			buf->len += needed;
			return;
		}
	}
}

void buf_printf(struct buf *buf, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	buf_vprintf(buf, format, args);
	va_end(args);
}

size_t utf8_char_len(const char *text, size_t len)
{
	static const uint32_t smallest[] = { 0, 0, 0x80, 0x800, 0x10000 };
	const uint8_t *bytes = (const uint8_t *)text;
	size_t count = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
	uint32_t code = bytes[0] & (0x7fU >> count);

	if (bytes[0] < 0x80)
		return 1;
	if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || count > len)
		return 0;
	for (size_t i = 1; i < count; i++) {
		if ((bytes[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (bytes[i] & 0x3f);
	}
	if (code < smallest[count] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
		return 0;
	return count;
}

bool utf8_is_valid(const char *text, size_t len)
{
	for (size_t at = 0, char_len; at < len; at += char_len) {
		char_len = utf8_char_len(text + at, len - at);
		if (!char_len)
			return false;
	}
	return true;
}

int utf8_control(const char *text, size_t char_len)
{
	const uint8_t *bytes = (const uint8_t *)text;

	if (char_len == 1 && (bytes[0] < 0x20 || bytes[0] == 0x7f))
		return bytes[0];
	if (char_len == 2 && bytes[0] == 0xc2 && bytes[1] < 0xa0)
		return bytes[1];
	return -1;
}

static void add_escaped(struct buf *buf, const char *text, size_t len, bool json)
{
	size_t plain = 0; /* where the run that needs no escape began */

	for (size_t at = 0; at < len;) {
		size_t char_len = utf8_char_len(text + at, len - at), next = at + MAX(char_len, 1);
		int control = utf8_control(text + at, char_len);
		bool quoted = json && (text[at] == '"' || text[at] == '\\');

		if (!char_len || control >= 0 || quoted) {
			buf_add(buf, text + plain, at - plain);
			if (quoted)
				buf_printf(buf, "\\%c", text[at]);
			else if (json)
				buf_printf(buf, "\\u%04x", char_len ? control : 0xfffd);
			else
				buf_printf(buf, "\\x%02x", char_len ? control : (uint8_t)text[at]);
			plain = next;
		}
		at = next;
	}
	buf_add(buf, len ? text + plain : "", len - plain);
}

void buf_add_json(struct buf *buf, const char *text, size_t len)
{
	buf_puts(buf, "\"");
	add_escaped(buf, text, len, true);
	buf_puts(buf, "\"");
}

void buf_add_printable(struct buf *buf, const char *text, size_t len)
{
	add_escaped(buf, text, len, false);
}

void buf_free(struct buf *buf)
{
	free(buf->data);
	*buf = (struct buf){ 0 };
}

struct human_size human_size(uint64_t bytes)
{
	static const char *const units[] = { "B", "kB", "MB", "GB", "TB", "PB", "EB" };
	struct human_size size;
	double value = (double)bytes;
	size_t unit = 0;

	for (; value >= 999.5; unit++)
		value /= 1000;
	snprintf(size.text, sizeof(size.text), "%.*f %s",
		 unit ? (value < 9.995) + (value < 99.95) : 0, value, units[unit]);
	return size;
}
