#include "catalog/nesting.h"

static void add_hex(struct buf *out, const char brackets[2], const struct buf *bytes)
{
	static const char hex[] = "0123456789abcdef";
	char *to = buf_extend(out, 2 * bytes->len + 2);

	out->failed |= bytes->failed;
	if (!to)
		return;
	*to++ = brackets[0];
	for (size_t i = 0; i < bytes->len; i++) {
		*to++ = hex[(uint8_t)bytes->data[i] >> 4];
		*to++ = hex[bytes->data[i] & 15];
	}
	*to = brackets[1];
}

void nesting_add_step(struct buf *nesting, enum step step, const struct buf *pickle,
		      const char *text, size_t len)
{
	/* The first step takes all that the others leave. */
	const char *end = nesting->len ? text + len : text;

	buf_add(nesting, &(char){ (char)step }, 1);
	if (step == STEP_PICKLED)
		add_hex(nesting, "()", pickle);
	for (; (text = memchr(text, '.', (size_t)(end - text))); text++)
		buf_add(nesting, "+", 1);
}

void nesting_add_class(struct buf *nesting, const struct buf *pickle)
{
	add_hex(nesting, "{}", pickle);
}

void nesting_add_passed(struct buf *nesting, size_t count)
{
	if (count)
		buf_printf(nesting, "#%zu", count);
}

void nesting_add_guise(struct buf *nesting, enum guise guise)
{
	if (guise)
		buf_printf(nesting, "=%c", guise);
}

bool nesting_splits_first_dot(const char *nesting, const char *name)
{
	size_t parts = 0, dots = 0;

	for (; nesting && *nesting; nesting++) {
		if (*nesting == '(' || *nesting == '{')
			nesting += strcspn(nesting, ")}") - 1;
		else
			parts += strchr("sikplt+", *nesting) != NULL;
	}
	for (; (name = strchr(name, '.')); name++)
		dots++;
	return parts > dots;
}

static int64_t place_of(const char *text, size_t len)
{
	int64_t place = 0;

	for (size_t i = 0; i < len; i++) {
		if (len > 18 || text[i] < '0' || text[i] > '9' || (i && !place))
			return -1;
		place = 10 * place + (text[i] - '0');
	}
	return len ? place : -1;
}

size_t nesting_split(const char *nesting, const char *name, size_t len,
		     struct nesting_key keys[MAX_NESTING_KEYS])
{
	size_t count = 0, first;

	/* At first, `len` counts a key's parts, and `place` says whether it is one. */
	for (; nesting && *nesting && !strchr("=@", *nesting); nesting++) {
		if (*nesting == '(' || *nesting == '{')
			nesting += strcspn(nesting, ")}") - 1;
		else if (*nesting == '+' && count)
			keys[count - 1].len++;
		else if (strchr("sikplt", *nesting) && count == MAX_NESTING_KEYS)
			return 0;
		else if (strchr("sikplt", *nesting))
			keys[count++] = (struct nesting_key){ NULL, 1, !!strchr("lt", *nesting) };
	}
	for (first = count; first--;) {
		struct nesting_key *key = &keys[first];
		const char *dot = first ? name + len : NULL;

		for (size_t i = 0; dot && i < key->len; i++)
			dot = memrchr(name, '.', (size_t)(dot - name));
		key->text = dot ? dot + 1 : name;
		key->len = (size_t)(name + len - key->text);
		key->place = key->place ? place_of(key->text, key->len) : -1;
		if (!dot) {
			memmove(keys, key, (count - first) * sizeof(*keys));
			return count - first;
		}
		len = (size_t)(dot - name);
	}
	return 0;
}

int catalog_keep_nesting(struct catalog *catalog, const char *text, size_t len, const char **out,
			 struct ckptfs_error *err)
{
	*out = len ? table_get(&catalog->nestings, text, len) : NULL;
	if (*out || !len)
		return 0;
	*out = arena_copy(&catalog->arena, text, len);
	return *out && !table_put(&catalog->nestings, *out, len, *out) ? 0 : error_no_memory(err);
}

void versions_strip(struct catalog *catalog, const struct string_list *prefixes)
{
	struct buf *versions = &catalog->versions;
	bool is_name = true;
	size_t kept = 0;

	for (size_t at = 0, len; at < versions->len; at += len, kept += len, is_name = !is_name) {
		for (size_t i = 0; is_name && i < prefixes->count; i++)
			if (!strncmp(versions->data + at, prefixes->items[i],
				     strlen(prefixes->items[i])))
				at += strlen(prefixes->items[i]);
		len = strlen(versions->data + at) + 1;
		memmove(versions->data + kept, versions->data + at, len);
	}
	versions->len = kept;
}

/* `numbers` maps a nesting to its own. Its first use is followed by its text. */
static void put_nesting(struct buf *out, struct table *numbers, const char *nesting)
{
	uint32_t len = nesting ? strlen(nesting) : 0;
	uint32_t known = len ? (uintptr_t)table_get(numbers, nesting, len) : 0;
	uint32_t number = len && !known ? numbers->count + 1 : known;

	buf_add(out, &number, sizeof(number));
	if (number == known)
		return;
	buf_add(out, &len, sizeof(len));
	buf_add(out, nesting, len);
	out->failed |= table_put(numbers, nesting, len, (void *)(uintptr_t)number) != 0;
}

void nestings_put(struct buf *out, const struct catalog *catalog)
{
	CLEANUP(table_free) struct table numbers = { 0 };
	size_t start = out->len;
	bool has_kinds = false;

	for (size_t i = 0; i < catalog->tensors.count; i++)
		put_nesting(out, &numbers, catalog->tensors.items[i]->nesting);
	for (size_t i = 0; i < catalog->values.count; i++) {
		const struct value *value = catalog->values.items[i];

		put_nesting(out, &numbers, value->nesting);
		buf_add(out, &(uint8_t){ value->kind }, 1);
		has_kinds |= value->kind != VALUE_UNSTATED;
	}
	if (catalog->versions.len)
		buf_add(out, catalog->versions.data, catalog->versions.len);
	else if (!numbers.count && !has_kinds)
		out->len = start;
}

struct parser {
	struct catalog *catalog;
	const char *where, *at, *end;
	ARRAY(const char *) nestings;
	struct ckptfs_error *err;
};

static void parser_free(struct parser *parser)
{
	free(parser->nestings.items);
}

static int malformed(const struct parser *parser)
{
	return error_set(parser->err, EBADMSG, "%s: the index has malformed key paths",
			 parser->where);
}

static int take(struct parser *parser, void *to, size_t len)
{
	if (len > (size_t)(parser->end - parser->at))
		return malformed(parser);
	memcpy(to, parser->at, len);
	parser->at += len;
	return 0;
}

/* `out` may be NULL. */
static int take_nesting(struct parser *parser, const char **out)
{
	uint32_t number = 0, len = 0;

	TRY(take(parser, &number, sizeof(number)));
	if (number > parser->nestings.count) {
		const char **added = ARRAY_PUSH(&parser->nestings);

		if (!added)
			return error_no_memory(parser->err);
		TRY(take(parser, &len, sizeof(len)));
		if (number != parser->nestings.count || len > (size_t)(parser->end - parser->at))
			return malformed(parser);
		TRY(catalog_keep_nesting(parser->catalog, parser->at, len, added, parser->err));
		parser->at += len;
	}
	if (number && out && !*out)
		*out = parser->nestings.items[number - 1];
	return 0;
}

int nestings_take(struct catalog *catalog, const char *where, const char *data, size_t len,
		  const struct entry_order *order, struct ckptfs_error *err)
{
	CLEANUP(parser_free)
	struct parser parser = {
		.catalog = catalog, .where = where, .at = data, .end = data + len, .err = err
	};

	if (!len)
		return 0;
	for (size_t i = 0; i < order->tensor_count; i++)
		TRY(take_nesting(&parser, &order->tensors[i]->nesting));
	for (size_t i = 0; i < order->value_count; i++) {
		struct value *value = order->values[i];
		uint8_t kind = 0;

		TRY(take_nesting(&parser, value ? &value->nesting : NULL));
		TRY(take(&parser, &kind, sizeof(kind)));
		if (value && kind <= VALUE_DESCRIBED)
			value->kind = kind;
	}
	if (parser.at == parser.end)
		return 0;
	if (parser.end[-1])
		return malformed(&parser);
	buf_add(&catalog->versions, parser.at, (size_t)(parser.end - parser.at));
	return buf_check(&catalog->versions, err);
}
