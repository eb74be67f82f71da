#include "parse/json.h"

#include <jansson.h>

/* A tree takes some fifty times the memory of its text. */
#define MAX_SKIPPED_SIZE MIB
#define MAX_VISITED_DEPTH 256

int cursor_read(struct json_cursor *json, const struct source *source, uint64_t offset,
		uint64_t size, struct arena *arena, struct ckptfs_error *err)
{
	char *text;

	if (size > MAX_JSON_SIZE)
		return error_set(err, EFBIG, "%s: its JSON is past the limit of %" PRIu64 " bytes",
				 source->name, MAX_JSON_SIZE);
	text = arena_alloc(arena, size + 1);
	if (!text)
		return error_no_memory(err);
	*json = cursor_of((struct json_text){ text, size });
	return source_read(source, text, size, offset, err);
}

struct json_cursor cursor_of(struct json_text text)
{
	return (struct json_cursor){ text.data, text.data, text.data + text.len, false };
}

static int expected(const struct json_cursor *json, const char *what, struct ckptfs_error *err)
{
	return error_set(err, EBADMSG, "bad JSON at byte %td: expected %s", json->at - json->begin,
			 what);
}

char cursor_peek(struct json_cursor *json)
{
	while (*json->at == ' ' || *json->at == '\n' || *json->at == '\r' || *json->at == '\t')
		json->at++;
	return *json->at;
}

static bool take(struct json_cursor *json, char wanted)
{
	if (cursor_peek(json) != wanted)
		return false;
	json->at++;
	return true;
}

static int take_with_jansson(struct json_cursor *json, size_t limit, json_t **value,
			     struct ckptfs_error *err)
{
	size_t left = (size_t)(json->end - json->at);
	json_error_t fault;

	errno = 0;
	*value = json_loadb(json->at, MIN(left, limit),
			    JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL |
				    JSON_DECODE_INT_AS_REAL,
			    &fault);
	if (errno == ENOMEM)
		return error_no_memory(err);
	if (*value) {
		json->at += fault.position;
		return 0;
	}
	if (json_error_code(&fault) == json_error_stack_overflow)
		return error_set(err, EFBIG, "its JSON nests too deeply");
	if (left > limit && (size_t)fault.position >= limit)
		return error_set(err, EFBIG, "an unknown JSON field is past the limit of %zu bytes",
				 limit);
	return error_set(err, EBADMSG, "bad JSON at byte %td: %s",
			 json->at - json->begin + fault.position, fault.text);
}

int cursor_string(struct json_cursor *json, struct json_text *text, struct ckptfs_error *err)
{
	json_auto_t *value = NULL;
	char *end;

	if (cursor_peek(json) != '"')
		return expected(json, "a string", err);
	text->data = end = json->at + 1;
	while (*end != '"' && *end != '\\' && (signed char)*end >= ' ')
		end++;
	if (*end == '"') {
		text->len = (size_t)(end - text->data);
		json->at = end + 1;
	} else {
		TRY(take_with_jansson(json, SIZE_MAX, &value, err));
		text->len = json_string_length(value);
		memcpy(text->data, json_string_value(value), text->len);
	}
	text->data[text->len] = '\0';
	return 0;
}

int cursor_enter(struct json_cursor *json, struct ckptfs_error *err)
{
	json->opened = true;
	return take(json, '{') ? 0 : expected(json, "an object", err);
}

int cursor_key(struct json_cursor *json, struct json_text *key, struct ckptfs_error *err)
{
	bool is_first = json->opened;

	json->opened = false;
	if (take(json, '}'))
		return 0;
	if (!is_first && !take(json, ','))
		return expected(json, "',' or '}'", err);
	TRY(cursor_string(json, key, err));
	return take(json, ':') ? 1 : expected(json, "':'", err);
}

static int take_number(struct json_cursor *json, int64_t *number, struct ckptfs_error *err)
{
	if (cursor_peek(json) < '0' || *json->at > '9')
		return expected(json, "a whole number that is not negative", err);
	for (*number = 0; *json->at >= '0' && *json->at <= '9'; json->at++)
		if (__builtin_mul_overflow(*number, 10, number) ||
		    __builtin_add_overflow(*number, *json->at - '0', number))
			return error_set(err, EFBIG, "a size overflows 63 bits");
	return 0;
}

int cursor_numbers(struct json_cursor *json, int64_t *numbers, int max, struct ckptfs_error *err)
{
	int count = 0;

	if (!take(json, '['))
		return expected(json, "a list", err);
	while (!take(json, ']')) {
		if (count && !take(json, ','))
			return expected(json, "',' or ']'", err);
		if (count == max)
			return error_set(err, EFBIG, "a list has more than %d terms", max);
		TRY(take_number(json, &numbers[count++], err));
	}
	return count;
}

int cursor_skip(struct json_cursor *json, struct ckptfs_error *err)
{
	json_auto_t *value = NULL;
	struct json_text text;

	if (cursor_peek(json) == '"')
		return cursor_string(json, &text, err);
	return take_with_jansson(json, MAX_SKIPPED_SIZE, &value, err);
}

int cursor_finish(struct json_cursor *json, struct ckptfs_error *err)
{
	cursor_peek(json);
	return json->at == json->end ? 0 : expected(json, "the end", err);
}

struct visitor {
	int (*visit)(void *arg, const struct json_string *);
	void *arg;
	struct json_text keys[MAX_VISITED_DEPTH];
};

// NOLINTNEXTLINE(misc-no-recursion): at most MAX_VISITED_DEPTH deep
static int visit_value(struct json_cursor *json, struct visitor *visitor, struct json_string string,
		       int level, struct ckptfs_error *err)
{
	char first = cursor_peek(json);
	size_t len;
	int rc = 0;

	if (level == MAX_VISITED_DEPTH)
		return error_set(err, EFBIG, "its JSON nests too deeply");
	if (first == '"') {
		string.begin = (size_t)(json->at - json->begin);
		TRY(cursor_string(json, &string.value, err));
		string.end = (size_t)(json->at - json->begin);
		return visitor->visit(visitor->arg, &string);
	}
	string.in_list = first == '[';
	if (first == '{') {
		struct json_text *key = &visitor->keys[string.depth++];

		TRY(cursor_enter(json, err));
		while ((rc = cursor_key(json, key, err)) > 0)
			TRY(visit_value(json, visitor, string, level + 1, err));
		return rc;
	}
	if (take(json, '[')) {
		for (bool is_first = true; !take(json, ']'); is_first = false)
			TRY(is_first || take(json, ',') ?
				    visit_value(json, visitor, string, level + 1, err) :
				    expected(json, "',' or ']'", err));
		return 0;
	}
	len = strcspn(json->at, ",]}\" \t\r\n");
	json->at += len;
	return len ? 0 : expected(json, "a value", err);
}

int json_each_string(struct json_text text, int (*visit)(void *arg, const struct json_string *),
		     void *arg, struct ckptfs_error *err)
{
	struct visitor visitor = { .visit = visit, .arg = arg };
	struct json_cursor json = cursor_of(text);

	json.at += bom_length(json.at);
	TRY(visit_value(&json, &visitor, (struct json_string){ .keys = visitor.keys }, 0, err));
	return cursor_finish(&json, err);
}
