/*
 * Steps through JSON without building a tree, which for a header of many tensors takes several
 * times as long as all the rest of opening it. It knows only objects, plain strings and lists of
 * whole numbers, and hands everything else to jansson. Errors do not name the file.
 */
#pragma once

#include "base/arena.h"
#include "store/source.h"

#define MAX_JSON_SIZE ((uint64_t)100000000) /* as in the safetensors library */

/* Followed by a NUL, and may hold others. */
struct json_text {
	char *data;
	size_t len;
};

struct json_cursor {
	char *begin, *at, *end; /* strings are decoded in place; `end` points at a NUL */
	bool opened;		/* an object has just begun */
};

/* Starts on a range of a source, which it copies into the arena. This error names the file. */
int cursor_read(struct json_cursor *json, const struct source *source, uint64_t offset,
		uint64_t size, struct arena *arena, struct ckptfs_error *err);
/* Starts on JSON that was inside a string. */
struct json_cursor cursor_of(struct json_text text);

/* The next character that is not white space. */
char cursor_peek(struct json_cursor *json);
int cursor_enter(struct json_cursor *json, struct ckptfs_error *err);
/* 1 with the next key of the object, whose value must then be taken or skipped; 0 at its end. */
int cursor_key(struct json_cursor *json, struct json_text *key, struct ckptfs_error *err);
int cursor_string(struct json_cursor *json, struct json_text *text, struct ckptfs_error *err);
/* A list of at most `max` numbers from 0 to INT64_MAX. Returns how many it had. */
int cursor_numbers(struct json_cursor *json, int64_t *numbers, int max, struct ckptfs_error *err);
int cursor_skip(struct json_cursor *json, struct ckptfs_error *err);
/* Only white space may be left. */
int cursor_finish(struct json_cursor *json, struct ckptfs_error *err);

/* A string that is no key. */
struct json_string {
	const struct json_text *keys; /* those that lead to it, from the outermost */
	int depth;		      /* their number */
	bool in_list;		      /* it is an item of a list, and not the last key's value */
	struct json_text value;
	size_t begin, end; /* where the text had it, quotes included */
};

/*
 * Visits the strings of a file that Python wrote, which may have NaN and Infinity, up to a fault or
 * a failure of `visit`. This uses up the text.
 */
int json_each_string(struct json_text text, int (*visit)(void *arg, const struct json_string *),
		     void *arg, struct ckptfs_error *err);

/* Of the mark with which some editors begin UTF-8: 3 or 0. */
static inline size_t bom_length(const char *text)
{
	return strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3;
}

static inline bool text_is(struct json_text text, const char *word)
{
	return text.len == strlen(word) && !memcmp(text.data, word, text.len);
}
