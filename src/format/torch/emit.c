#include "format/torch/emit.h"

#include <endian.h>
#include <jansson.h>
#include <libdeflate.h>
#include <math.h>

#define MAX_JSON_DEPTH 1000

static void put_number(struct buf *out, uint64_t number, size_t size)
{
	buf_add(out, &(uint64_t){ htole64(number) }, size);
}

void emit(struct buf *out, enum opcode opcode, uint64_t operand, size_t size)
{
	put_number(out, opcode, 1);
	put_number(out, operand, size);
}

void emit_op(struct buf *out, enum opcode opcode)
{
	emit(out, opcode, 0, 0);
}

void emit_counted(struct buf *out, enum opcode opcode, const void *data, size_t len)
{
	emit(out, opcode, len, opcode == OP_LONG1 ? 1 : 4);
	buf_add(out, data, len);
}

void emit_string(struct buf *out, const char *text)
{
	emit_counted(out, OP_BINUNICODE, text, strlen(text));
}

void emit_global(struct buf *out, const char *module, const char *name)
{
	buf_printf(out, "%c%s\n%s\n", OP_GLOBAL, module, name);
}

void emit_int(struct buf *out, int64_t number)
{
	if (number == (int32_t)number)
		emit(out, OP_BININT, (uint64_t)number, 4);
	else
		emit_counted(out, OP_LONG1, &(uint64_t){ htole64((uint64_t)number) }, 8);
}

void emit_float(struct buf *out, double number)
{
	uint64_t bits;

	memcpy(&bits, &number, sizeof(bits));
	emit(out, OP_BINFLOAT, __builtin_bswap64(bits), 8);
}

/* ---- JSON. Jansson reads the scalars, but it would refuse a list with a NaN. ---- */

struct json_rest {
	const char *at, *end;
};

static bool take_word(struct json_rest *json, const char *word)
{
	size_t len = strlen(word);

	while (json->at < json->end && *json->at && strchr(" \t\r\n", *json->at))
		json->at++;
	if ((size_t)(json->end - json->at) < len || memcmp(json->at, word, len) != 0)
		return false;
	json->at += len;
	return true;
}

static bool emit_scalar(struct buf *out, struct json_rest *json, bool is_key)
{
	json_error_t error;
	json_auto_t *value =
		json_loadb(json->at, (size_t)(json->end - json->at),
			   JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL, &error);

	if (!value || (is_key && !json_is_string(value)))
		return false;
	json->at += error.position;
	if (json_is_string(value))
		emit_counted(out, OP_BINUNICODE, json_string_value(value),
			     json_string_length(value));
	else if (json_is_integer(value))
		emit_int(out, json_integer_value(value));
	else if (json_is_real(value))
		emit_float(out, json_real_value(value));
	else
		emit_op(out, json_is_null(value) ? OP_NONE :
			     json_is_true(value) ? OP_NEWTRUE :
						   OP_NEWFALSE);
	return true;
}

static bool emit_json_value(struct buf *out, struct json_rest *json, int depth)
{
	bool is_dict = take_word(json, "{");
	const char *closing = is_dict ? "}" : "]";

	if (!is_dict && !take_word(json, "[")) {
		double special = take_word(json, "NaN")	      ? NAN :
				 take_word(json, "Infinity")  ? INFINITY :
				 take_word(json, "-Infinity") ? -INFINITY :
								0;

		if (isfinite(special))
			return emit_scalar(out, json, false);
		emit_float(out, special);
		return true;
	}
	emit_op(out, is_dict ? OP_EMPTY_DICT : OP_EMPTY_LIST);
	if (take_word(json, closing))
		return true;
	do {
		if (depth > MAX_JSON_DEPTH ||
		    (is_dict && !(emit_scalar(out, json, true) && take_word(json, ":"))) ||
		    !emit_json_value(out, json, depth + 1))
			return false;
		emit_op(out, is_dict ? OP_SETITEM : OP_APPEND);
	} while (take_word(json, ","));
	return take_word(json, closing);
}

bool emit_json(struct buf *out, const char *text, size_t len)
{
	struct json_rest json = { text, text + len };

	return len && emit_json_value(out, &json, 0) && take_word(&json, "") && json.at == json.end;
}

/* ---- Zips ---- */

void zip_emit_member(struct zip_draft *zip, struct buf *out, const char *name, const void *data,
		     size_t len)
{
	uint32_t crc = data ? libdeflate_crc32(0, data, len) : 0;
	size_t before = out->len;

	buf_puts(out, "PK\3\4");
	buf_add(&zip->directory, "PK\1\2\0\0", 6);
	for (int i = 0; i < 2; i++) {
		struct buf *to = i ? &zip->directory : out;

		buf_add(to, (char[10]){ 0 }, 10); /* version, flags, method and time */
		put_number(to, crc, 4);
		put_number(to, len, 4);
		put_number(to, len, 4);
		put_number(to, strlen(name), 4); /* and no extra field */
	}
	buf_add(&zip->directory, (char[10]){ 0 }, 10); /* comment, disk and attributes */
	put_number(&zip->directory, zip->size, 4);
	buf_puts(&zip->directory, name);
	buf_puts(out, name);
	zip->size += out->len - before + len;
	zip->members++;
	if (data)
		buf_add(out, data, len);
}

void zip_emit_end(struct zip_draft *zip, struct buf *out)
{
	out->failed |= zip->directory.failed;
	if (!out->failed)
		buf_add(out, zip->directory.data, zip->directory.len);
	buf_add(out, "PK\5\6\0\0\0\0", 8); /* one disk */
	put_number(out, zip->members, 2);
	put_number(out, zip->members, 2);
	put_number(out, zip->directory.len, 4);
	put_number(out, zip->size, 6); /* and no comment */
	buf_free(&zip->directory);
}
