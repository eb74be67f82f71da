#include "format/torch/text.h"

#include <float.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <xxhash.h>

#include "format/torch/tensor.h"

#define OBJECT_COST 64
#define BYTE_COST 4
/* Objects of unknown classes may link to anything, so their text is cut short, not refused. */
#define MAX_OBJECT_TEXT (256 * KIB)
#define MAX_OBJECT_DEPTH 24

struct writer {
	const struct pickle *pickle;
	struct allowance *allowance;
	struct buf *out;
	size_t paid;	   /* how much of `out` the allowance has paid for */
	size_t object_end; /* where the text of the outermost object must end; 0 outside any */
	int depth, object_depth;
	bool not_json, has_classes, describes, omits;
	pickle_ref path[MAX_PICKLE_DEPTH + MAX_OBJECT_DEPTH];
	struct ckptfs_error *err;
};

struct allowance allowance_of(const struct pickle *pickle)
{
	return (struct allowance){ (int64_t)(64 * MIB + OBJECT_COST * 2 * pickle->size) };
}

int allowance_spend(struct allowance *allowance, size_t text_len, struct ckptfs_error *err)
{
	allowance->left -= (int64_t)(OBJECT_COST + BYTE_COST * text_len);
	return allowance->left < 0 ? error_set(err, EFBIG, "its pickle expands past the limit") : 0;
}

int pickle_check_depth(int depth, struct ckptfs_error *err)
{
	if (depth < MAX_PICKLE_DEPTH)
		return 0;
	return error_set(err, EFBIG, "its pickle has a cycle or nests deeper than %d levels",
			 MAX_PICKLE_DEPTH);
}

/* As Python's json module writes it, in any locale. */
static void write_float(struct buf *out, double value)
{
	locale_t plain, before;
	char text[40];

	if (!isfinite(value)) {
		buf_puts(out, isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity");
		return;
	}
	plain = newlocale(LC_ALL_MASK, "C", NULL);
	before = uselocale(plain);
	for (int digits = fabs(value) < DBL_MIN ? 1 : 15; digits <= 17; digits++) {
		/* Python takes to an exponent at 1e16, and printf at 10 to its precision. */
		if (fabs(value) >= 1e16 && digits == 17)
			snprintf(text, sizeof(text), "%.16e", value);
		else
			snprintf(text, sizeof(text), "%.*g",
				 fabs(value) >= 1e15 && fabs(value) < 1e16 ? MAX(digits, 16) :
									     digits,
				 value);
		if (strtod(text, NULL) == value)
			break;
	}
	uselocale(before);
	if (plain)
		freelocale(plain);
	buf_printf(out, "%s%s", text, strpbrk(text, ".e") ? "" : ".0");
}

/* Stands for content too long to show, so that different values still get different texts. */
static void write_digest(struct buf *out, const char *type, const void *bytes, size_t len)
{
	buf_printf(out, "%s(%zu bytes, xxh3=%016" PRIx64 ")", type, len, XXH3_64bits(bytes, len));
}

/* In decimal, by long division; one too long for that is only described. */
static void write_big_int(struct buf *out, const uint8_t *bytes, size_t len)
{
	uint8_t magnitude[64];
	char digits[3 * sizeof(magnitude) + 2], *digit = digits + sizeof(digits) - 1;
	bool negative = bytes[len - 1] & 0x80;
	unsigned carry = negative;

	if (len > sizeof(magnitude)) {
		write_digest(out, "int", bytes, len);
		return;
	}
	for (size_t i = 0; i < len; i++, carry >>= 8) {
		carry += negative ? (uint8_t)~bytes[i] : bytes[i];
		magnitude[i] = (uint8_t)carry;
	}
	for (*digit = '\0'; len;) {
		unsigned rest = 0;

		for (size_t i = len; i--; rest %= 10) {
			rest = rest << 8 | magnitude[i];
			magnitude[i] = (uint8_t)(rest / 10);
		}
		*--digit = (char)('0' + rest);
		while (len && !magnitude[len - 1])
			len--;
	}
	buf_printf(out, "%s%s", negative ? "-" : "", digit);
}

static void write_bytes(struct buf *out, const uint8_t *bytes, size_t len)
{
	static const char hex[] = "0123456789abcdef";

	buf_puts(out, "b\"");
	for (size_t i = 0; i < len; i++) {
		if (bytes[i] >= ' ' && bytes[i] < 0x7f && bytes[i] != '"' && bytes[i] != '\\')
			buf_add(out, &bytes[i], 1);
		else
			buf_add(out, (char[]){ '\\', 'x', hex[bytes[i] >> 4], hex[bytes[i] & 15] },
				4);
	}
	buf_puts(out, "\"");
}

/* A metric is often a NumPy scalar: scalar(dtype("f8"), its bytes). */
static bool write_numpy_scalar(const struct writer *w, pickle_ref ref)
{
	const struct pickle *pickle = w->pickle;
	pickle_ref args = pickle_part(pickle, ref, PICKLE_ARGS),
		   dtype = pickle_item(pickle, args, 0);
	pickle_ref code = pickle_item(pickle, pickle_part(pickle, dtype, PICKLE_ARGS), 0);
	pickle_ref order = pickle_item(pickle, pickle_part(pickle, dtype, PICKLE_STATE), 1);
	pickle_ref bytes = pickle_item(pickle, args, 1);
	const char *kind = pickle_string(pickle, code) ?: "";
	size_t size = pickle_count(pickle, bytes);
	union {
		double f8;
		float f4;
		uint64_t bits;
	} value = { 0 };

	if (!strstr(pickle_class(pickle, ref), "core.multiarray.scalar") ||
	    pickle_string_is(pickle, order, ">") || pickle_type(pickle, bytes) != PICKLE_BYTES ||
	    !size || size > sizeof(value))
		return false;
	memcpy(&value, pickle_body(pickle, bytes), size);
	if (*kind == 'f' && size >= sizeof(float))
		write_float(w->out, size == sizeof(float) ? value.f4 : value.f8);
	else if (*kind == 'i')
		buf_printf(w->out, "%" PRId64,
			   (int64_t)(value.bits << (64 - 8 * size)) >> (64 - 8 * size));
	else if (*kind == 'u')
		buf_printf(w->out, "%" PRIu64, value.bits);
	else if (*kind == 'b')
		buf_puts(w->out, value.bits ? "true" : "false");
	else
		return false;
	return true;
}

static bool write_tensor(const struct writer *w, pickle_ref ref)
{
	struct torch_tensor tensor;

	if (torch_tensor_decode(w->pickle, ref, &tensor, NULL) < 0)
		return false;
	buf_printf(w->out, "tensor(%s, [", dtypes[tensor.dtype].name);
	for (int d = 0; d < tensor.ndim; d++)
		buf_printf(w->out, "%s%" PRId64, d ? ", " : "", tensor.shape[d]);
	buf_puts(w->out, "])");
	return true;
}

static int write_value(struct writer *w, pickle_ref ref);

/* JSON's keys are strings, so numbers and the like are quoted. */
static int write_key(struct writer *w, pickle_ref key)
{
	const char *quote = pickle_type(w->pickle, key) <= PICKLE_BIG_INT ? "\"" : "";

	buf_puts(w->out, quote);
	TRY(write_value(w, key));
	buf_printf(w->out, "%s: ", quote);
	return 0;
}

static int write_items(struct writer *w, pickle_ref ref, const char brackets[2])
{
	bool is_dict = pickle_type(w->pickle, ref) == PICKLE_DICT;
	struct pickle_items items = (is_dict ? pickle_pairs : pickle_items)(w->pickle, ref);

	buf_add(w->out, &brackets[0], 1);
	for (size_t i = 0; i < items.count; i++) {
		buf_puts(w->out, i ? ", " : "");
		if (w->object_end && w->out->len > w->object_end) {
			buf_puts(w->out, "...");
			w->omits = true;
			break;
		}
		if (is_dict)
			TRY(write_key(w, items.at[i++]));
		TRY(write_value(w, items.at[i]));
	}
	buf_add(w->out, &brackets[1], 1);
	return 0;
}

static int write_object(struct writer *w, pickle_ref ref)
{
	const pickle_ref *parts = pickle_body(w->pickle, ref);
	bool is_outermost = !w->object_end;

	if (write_numpy_scalar(w, ref))
		return 0;
	w->describes = true;
	if (write_tensor(w, ref)) {
		w->omits = true;
		return 0;
	}
	if (is_outermost) {
		w->object_end = w->out->len + MAX_OBJECT_TEXT;
		w->object_depth = w->depth;
	}
	TRY(write_value(w, parts[PICKLE_CLASS]));
	TRY(write_items(w, parts[PICKLE_ARGS], "()"));
	for (int part = PICKLE_STATE; part < PICKLE_PARTS; part++) {
		if (parts[part]) {
			buf_puts(w->out, " ");
			TRY(write_value(w, parts[part]));
		}
	}
	if (is_outermost)
		w->object_end = 0;
	return 0;
}

/* Inside an object: marks a link to what encloses it, or a cut. False if it is neither. */
static bool write_instead(struct writer *w, pickle_ref ref)
{
	for (int i = 0; i < w->depth; i++) {
		if (w->path[i] == ref) {
			buf_printf(w->out, "cycle(%d)", w->depth - i);
			return true;
		}
	}
	if (w->depth - w->object_depth < MAX_OBJECT_DEPTH && w->out->len <= w->object_end)
		return false;
	buf_puts(w->out, "...");
	w->omits = true;
	return true;
}

static int write_nested(struct writer *w, pickle_ref ref)
{
	enum pickle_type type = pickle_type(w->pickle, ref);

	if (!w->object_end)
		TRY(pickle_check_depth(w->depth, w->err));
	else if (write_instead(w, ref))
		return 0;
	w->path[w->depth++] = ref;
	TRY(type == PICKLE_OBJECT ? write_object(w, ref) :
				    write_items(w, ref, type == PICKLE_DICT ? "{}" : "[]"));
	w->depth--;
	return 0;
}

/* Notes what the text loses of this object itself, apart from what is in it. */
static void note_losses(struct writer *w, pickle_ref ref)
{
	enum pickle_type type = pickle_type(w->pickle, ref);
	size_t count = pickle_count(w->pickle, ref);

	if (type == PICKLE_STRING)
		w->not_json |= !utf8_is_valid(pickle_string(w->pickle, ref), count);
	else
		w->not_json |= type == PICKLE_DICT ? count > 0 :
						     type > PICKLE_FLOAT && type != PICKLE_LIST;
	w->has_classes |=
		type == PICKLE_GLOBAL || type == PICKLE_OBJECT || pickle_origin(w->pickle, ref);
	w->omits |= type == PICKLE_SKIPPED || type == PICKLE_PERSISTENT;
}

static int write_value(struct writer *w, pickle_ref ref)
{
	const struct pickle *pickle = w->pickle;
	const void *body = pickle_body(pickle, ref & 1 ? 0 : ref);
	size_t count = pickle_count(pickle, ref);
	int64_t integer;
	double real;

	TRY(allowance_spend(w->allowance, w->out->len - w->paid, w->err));
	w->paid = w->out->len;
	if (pickle_int(pickle, ref, &integer)) {
		buf_printf(w->out, "%" PRId64, integer);
		return 0;
	}
	note_losses(w, ref);
	switch (pickle_type(pickle, ref)) {
	case PICKLE_ABSENT:
	case PICKLE_NONE:
		buf_puts(w->out, "null");
		return 0;
	case PICKLE_BOOL:
		buf_puts(w->out, count ? "true" : "false");
		return 0;
	case PICKLE_FLOAT:
		memcpy(&real, body, sizeof(real));
		write_float(w->out, real);
		return 0;
	case PICKLE_SKIPPED:
		memcpy(&integer, body, sizeof(integer));
		buf_printf(w->out, "<%" PRId64 " bytes>", integer);
		return 0;
	case PICKLE_BIG_INT:
		write_big_int(w->out, body, count);
		return allowance_spend(w->allowance, count, w->err);
	case PICKLE_STRING:
		buf_add_json(w->out, body, count);
		return 0;
	case PICKLE_BYTES:
		if (w->object_end && count > MAX_OBJECT_TEXT / 16)
			write_digest(w->out, "bytes", body, count);
		else
			write_bytes(w->out, body, count);
		return allowance_spend(w->allowance, count / 8, w->err);
	case PICKLE_GLOBAL:
		buf_add_printable(w->out, pickle_global(pickle, ref),
				  strlen(pickle_global(pickle, ref)));
		return 0;
	case PICKLE_PERSISTENT:
		buf_puts(w->out, "<storage>");
		return 0;
	default:
		return write_nested(w, ref);
	}
}

static int write_whole(struct writer *w, pickle_ref ref)
{
	TRY(write_value(w, ref));
	TRY(allowance_spend(w->allowance, w->out->len - w->paid, w->err));
	return buf_check(w->out, w->err);
}

int pickle_describe(const struct pickle *pickle, pickle_ref ref, struct allowance *allowance,
		    struct buf *out, struct ckptfs_error *err)
{
	struct writer w = {
		.pickle = pickle, .allowance = allowance, .out = out, .paid = out->len, .err = err
	};

	TRY(write_whole(&w, ref));
	if (w.describes || w.omits)
		return VALUE_DESCRIBED;
	if (w.has_classes)
		return VALUE_PICKLED;
	return w.not_json ? VALUE_PLAIN : VALUE_JSON;
}

int pickle_text(const struct pickle *pickle, pickle_ref ref, struct allowance *allowance,
		struct buf *out, struct ckptfs_error *err)
{
	struct writer w = {
		.pickle = pickle, .allowance = allowance, .out = out, .paid = out->len, .err = err
	};

	TRY(write_whole(&w, ref));
	return w.omits;
}

/* As Python's repr() of bytes, or of a string whose characters beyond ASCII are all printable. */
static void write_repr(struct buf *out, const uint8_t *text, size_t len, bool is_bytes)
{
	uint8_t quote = memchr(text, '\'', len) && !memchr(text, '"', len) ? '"' : '\'';

	buf_printf(out, "%s%c", is_bytes ? "b" : "", quote);
	for (const uint8_t *at = text; at < text + len; at++) {
		if (*at == quote || *at == '\\')
			buf_printf(out, "\\%c", *at);
		else if (*at == '\t' || *at == '\n' || *at == '\r')
			buf_puts(out, *at == '\t' ? "\\t" : *at == '\n' ? "\\n" : "\\r");
		else if (*at < ' ' || *at == 0x7f || (is_bytes && *at > 0x7f))
			buf_printf(out, "\\x%02x", *at);
		else
			buf_add(out, at, 1);
	}
	buf_add(out, &quote, 1);
}

static int write_key_text(struct writer *w, pickle_ref key, int depth)
{
	const struct pickle *pickle = w->pickle;
	enum pickle_type type = pickle_type(pickle, key);
	struct pickle_items items = pickle_items(pickle, key);
	double real = 0;

	TRY(pickle_check_depth(depth, w->err));
	if (type == PICKLE_FLOAT)
		memcpy(&real, pickle_body(pickle, key), sizeof(real));
	if (type == PICKLE_STRING || type == PICKLE_BYTES) {
		write_repr(w->out, (const uint8_t *)pickle_body(pickle, key),
			   pickle_count(pickle, key), type == PICKLE_BYTES);
	} else if (type == PICKLE_NONE) {
		buf_puts(w->out, "None");
	} else if (type == PICKLE_BOOL) {
		buf_puts(w->out, pickle_is_true(pickle, key) ? "True" : "False");
	} else if (!isfinite(real)) {
		buf_puts(w->out, isnan(real) ? "nan" : real < 0 ? "-inf" : "inf");
	} else if (type == PICKLE_TUPLE) {
		buf_puts(w->out, "(");
		for (size_t i = 0; i < items.count; i++) {
			buf_puts(w->out, i ? ", " : "");
			TRY(write_key_text(w, items.at[i], depth + 1));
		}
		buf_puts(w->out, items.count == 1 ? ",)" : ")");
	} else {
		TRY(write_value(w, key));
	}
	TRY(allowance_spend(w->allowance, w->out->len - w->paid, w->err));
	w->paid = w->out->len;
	return 0;
}

int pickle_key_text(const struct pickle *pickle, pickle_ref key, struct allowance *allowance,
		    struct buf *out, struct ckptfs_error *err)
{
	if (pickle_string(pickle, key)) {
		buf_add(out, pickle_string(pickle, key), pickle_count(pickle, key));
		return 0;
	}
	return write_key_text(&(struct writer){ .pickle = pickle,
						.allowance = allowance,
						.out = out,
						.paid = out->len,
						.err = err },
			      key, 0);
}
