/* Where it has the choice, it writes only the opcodes that torch.load takes with weights_only. */
#include "format/torch/blob.h"

#include "format/torch/emit.h"

#define MAX_BLOB_DEPTH 1000 /* Python's own pickler stops sooner */

/* The folder in the zip, by which these blobs are told from PyTorch's, in Python too. */
#define FOLDER "ckptfs/"
#define FIRST_NAME_AT 30

/* Protocol 2 spells bytes as the UTF-8 of their Latin-1 reading. */
static void put_bytes(struct blob_writer *w, const uint8_t *bytes, size_t len)
{
	size_t spelled = len;
	uint8_t *to;

	for (size_t i = 0; i < len; i++)
		spelled += bytes[i] >> 7;
	emit_global(&w->out, "_codecs", "encode");
	emit(&w->out, OP_BINUNICODE, spelled, 4);
	to = (uint8_t *)buf_extend(&w->out, spelled);
	for (size_t i = 0; to && i < len; i++) {
		if (bytes[i] >> 7)
			*to++ = 0xc0 | bytes[i] >> 6;
		*to++ = bytes[i] >> 7 ? bytes[i] & 0xbf : bytes[i];
	}
	emit_counted(&w->out, OP_BINUNICODE, "latin1", strlen("latin1"));
	emit_op(&w->out, OP_TUPLE2);
	emit_op(&w->out, OP_REDUCE);
}

static bool is_remembered(const struct blob_writer *w, pickle_ref ref)
{
	return w->entries[ref / 2] > w->earlier_entries;
}

static void recall(struct blob_writer *w, pickle_ref ref)
{
	emit(&w->out, OP_LONG_BINGET, w->entries[ref / 2] - w->earlier_entries, 4);
}

/* For what was just made. False if a cycle through its parts made it first: that one counts. */
static bool remember(struct blob_writer *w, pickle_ref ref)
{
	if (is_remembered(w, ref)) {
		emit_op(&w->out, OP_POP);
		recall(w, ref);
		return false;
	}
	w->entries[ref / 2] = ++w->entry_count;
	emit(&w->out, OP_LONG_BINPUT, w->entry_count - w->earlier_entries, 4);
	return true;
}

static int write_value(struct blob_writer *w, pickle_ref ref, int depth);

static int write_items(struct blob_writer *w, pickle_ref ref, enum opcode closing, int depth)
{
	struct pickle_items items =
		(closing == OP_SETITEMS ? pickle_pairs : pickle_items)(w->pickle, ref);

	emit_op(&w->out, OP_MARK);
	for (size_t i = 0; i < items.count; i++)
		TRY(write_value(w, items.at[i], depth + 1));
	emit_op(&w->out, closing);
	return 0;
}

/* Adds the items of `content` to what was just made. */
static int write_content(struct blob_writer *w, pickle_ref content, int depth)
{
	enum pickle_type type = pickle_type(w->pickle, content);

	if (!pickle_count(w->pickle, content))
		return 0;
	return write_items(w, content,
			   type == PICKLE_DICT ? OP_SETITEMS :
			   type == PICKLE_SET  ? OP_ADDITEMS :
						 OP_APPENDS,
			   depth);
}

/* Makes an object, as yet without items or attributes. */
static int write_call(struct blob_writer *w, pickle_ref object, int depth)
{
	const pickle_ref *parts = pickle_body(w->pickle, object);
	enum opcode opcode = pickle_count(w->pickle, object);

	TRY(write_value(w, parts[PICKLE_CLASS], depth + 1));
	if (opcode == OP_NEWOBJ_EX) {
		TRY(write_value(w, pickle_item(w->pickle, parts[PICKLE_ARGS], 0), depth + 1));
		TRY(write_value(w, pickle_item(w->pickle, parts[PICKLE_ARGS], 1), depth + 1));
	} else {
		TRY(write_value(w, parts[PICKLE_ARGS], depth + 1));
	}
	emit_op(&w->out, opcode);
	return 0;
}

/* `object` is `ref` or its origin. */
static int write_object(struct blob_writer *w, pickle_ref ref, pickle_ref object, int depth)
{
	const pickle_ref *parts = pickle_body(w->pickle, object);

	TRY(write_call(w, object, depth));
	if (!remember(w, ref))
		return 0;
	TRY(write_content(w, parts[PICKLE_CONTENT], depth));
	if (parts[PICKLE_STATE]) {
		TRY(write_value(w, parts[PICKLE_STATE], depth + 1));
		emit_op(&w->out, OP_BUILD);
	}
	return 0;
}

/* A tuple, or what a class makes of one. */
static int write_tuple(struct blob_writer *w, pickle_ref ref, const char *module, const char *name,
		       int depth)
{
	if (module)
		emit_global(&w->out, module, name);
	TRY(write_items(w, ref, OP_TUPLE, depth));
	if (module) {
		emit_op(&w->out, OP_TUPLE1);
		emit_op(&w->out, OP_REDUCE);
	}
	return 0;
}

static int write_global(struct blob_writer *w, pickle_ref ref)
{
	const char *joined = pickle_global(w->pickle, ref);
	const char *module = pickle_string(w->pickle, pickle_body(w->pickle, ref)[1]);

	if (strlen(joined) >= MAX_GLOBAL_PART ||
	    strnlen(module, MAX_GLOBAL_PART) >= strlen(joined) || strchr(joined, '\n'))
		return error_set(w->err, ENOTSUP, "a class in it has a malformed name");
	emit_global(&w->out, module, joined + strlen(module) + 1);
	return 0;
}

/* What is whole before anything can refer to it. */
static int write_finished(struct blob_writer *w, pickle_ref ref, int depth)
{
	const void *body = pickle_body(w->pickle, ref);
	size_t count = pickle_count(w->pickle, ref);
	bool is_size = w->pickle->heap[ref / 2] & PICKLE_IS_SIZE;

	switch (pickle_type(w->pickle, ref)) {
	case PICKLE_BIG_INT:
		emit_counted(&w->out, count <= UINT8_MAX ? OP_LONG1 : OP_LONG4, body, count);
		return 0;
	case PICKLE_STRING:
		emit_counted(&w->out, OP_BINUNICODE, body, count);
		return 0;
	case PICKLE_BYTES:
		put_bytes(w, body, count);
		return 0;
	case PICKLE_TUPLE:
		return write_tuple(w, ref, is_size ? "torch" : NULL, "Size", depth);
	case PICKLE_SET:
		return write_tuple(w, ref, "builtins", "set", depth);
	case PICKLE_GLOBAL:
		return write_global(w, ref);
	default:
		return error_set(w->err, ENOTSUP, "it holds a tensor or a string past the limit");
	}
}

/* False if it is no number, truth value or None. */
static bool put_simple(struct blob_writer *w, pickle_ref ref)
{
	enum pickle_type type = pickle_type(w->pickle, ref);
	int64_t bits;
	double real;

	if (pickle_int(w->pickle, ref, &bits)) {
		emit_int(&w->out, bits);
	} else if (type == PICKLE_FLOAT) {
		memcpy(&real, pickle_body(w->pickle, ref), sizeof(real));
		emit_float(&w->out, real);
	} else if (type == PICKLE_BOOL) {
		emit_op(&w->out, pickle_is_true(w->pickle, ref) ? OP_NEWTRUE : OP_NEWFALSE);
	} else if (type <= PICKLE_NONE) {
		emit_op(&w->out, OP_NONE);
	}
	return type <= PICKLE_FLOAT;
}

static int write_value(struct blob_writer *w, pickle_ref ref, int depth)
{
	enum pickle_type type = pickle_type(w->pickle, ref);
	pickle_ref object = type == PICKLE_OBJECT ? ref : pickle_origin(w->pickle, ref);

	TRY(allowance_spend(&w->allowance, w->out.len - w->paid, w->err));
	w->paid = w->out.len;
	if (put_simple(w, ref))
		return 0;
	if (is_remembered(w, ref)) {
		recall(w, ref);
		return 0;
	}
	if (depth > MAX_BLOB_DEPTH)
		return error_set(w->err, EFBIG, "it nests deeper than %d levels", MAX_BLOB_DEPTH);
	if (object)
		return write_object(w, ref, object, depth);
	if (type == PICKLE_LIST || type == PICKLE_DICT) {
		emit_op(&w->out, type == PICKLE_LIST ? OP_EMPTY_LIST : OP_EMPTY_DICT);
		remember(w, ref);
		return write_content(w, ref, depth);
	}
	TRY(write_finished(w, ref, depth));
	remember(w, ref);
	return 0;
}

int blob_of_pickle(const char *pickle, size_t len, struct buf *zip, struct ckptfs_error *err)
{
	struct zip_draft draft = { 0 };

	if (len > MAX_PICKLE_SIZE)
		return error_set(err, EFBIG, "its pickle is past the limit of 2 GiB");
	zip_emit_member(&draft, zip, FOLDER "data.pkl", pickle, len);
	zip_emit_member(&draft, zip, FOLDER "version", "3\n", 2);
	zip_emit_end(&draft, zip);
	return buf_check(zip, err);
}

static int write_pickle(struct blob_writer *w, int (*write)(struct blob_writer *, pickle_ref, int),
			pickle_ref ref)
{
	if (!w->entries)
		w->entries = calloc(w->pickle->heap_words, sizeof(*w->entries));
	if (!w->entries || w->entry_count > UINT32_MAX - w->pickle->heap_words)
		return error_no_memory(w->err);
	w->earlier_entries = w->entry_count;
	w->out.len = w->paid = 0;
	/* The protocol decides how the names of classes are looked up. */
	emit(&w->out, OP_PROTO, MAX(w->pickle->protocol, 2), 1);
	TRY(write(w, ref, 0));
	emit_op(&w->out, OP_STOP);
	TRY(allowance_spend(&w->allowance, w->out.len - w->paid, w->err));
	return buf_check(&w->out, w->err);
}

int blob_pickle(struct blob_writer *w, pickle_ref ref)
{
	return write_pickle(w, write_value, ref);
}

int blob_pickle_empty(struct blob_writer *w, pickle_ref container)
{
	return write_pickle(w, write_call, pickle_origin(w->pickle, container) ?: container);
}

int blob_write(struct blob_writer *w, pickle_ref ref, struct buf *blob)
{
	TRY(blob_pickle(w, ref));
	return blob_of_pickle(w->out.data, w->out.len, blob, w->err);
}

void blob_writer_free(struct blob_writer *w)
{
	buf_free(&w->out);
	free(w->entries);
}

bool blob_is_rewritten(const struct buf *blob)
{
	return blob->len > FIRST_NAME_AT &&
	       !strncmp(blob->data + FIRST_NAME_AT, FOLDER, strlen(FOLDER));
}
