#include "format/model/references.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>

#include "format/table.h"
#include "parse/json.h"

#define BLANK " \t\f"
/* These keep the search for a tokenizer's files linear. */
#define MAX_TABLE 4096
#define MAX_NAMES 256

struct finder {
	const char *name;
	reference_fn found;
	void *arg;
	int rc;	   /* of `found` */
	int names; /* that were looked up or followed in a Python file */
};

PRINTF_LIKE(3, 4)
static int report(struct finder *finder, enum reference kind, const char *format, ...)
{
	char path[PATH_MAX];
	va_list args;
	int len;

	va_start(args, format);
	len = vsnprintf(path, sizeof(path), format, args);
	va_end(args);
	return finder->rc = len < (int)sizeof(path) ? finder->found(finder->arg, kind, path) : 0;
}

/* ---- Configs ---- */

/* Of "module.Class", or "org/repo--module.Class", whose code a saved model has beside it too. */
static int report_class(struct finder *finder, enum reference kind, const char *class)
{
	const char *dashes = strstr(class, "--"), *module = dashes ? dashes + 2 : class;
	const char *dot = strrchr(module, '.');

	return dot ? report(finder, kind, "%.*s.py", (int)(dot - module), module) : 0;
}

static bool lies_under(const struct json_string *string, const char *key)
{
	for (int i = 0; i < string->depth; i++)
		if (text_is(string->keys[i], key))
			return true;
	return false;
}

static int visit_string(void *arg, const struct json_string *string)
{
	struct finder *finder = arg;
	const char *value = string->value.data;

	if (!strcmp(finder->name, "modules.json")) {
		if (string->depth == 1 && lies_under(string, "path"))
			return report(finder, REFERENCE_MODULE, "%s", value);
		return string->depth == 1 && lies_under(string, "type") ?
			       report_class(finder, REFERENCE_TOP_FILE, value) :
			       0;
	}
	/* A router maps the folders of its routes to their classes. */
	if (string->depth == 2 && text_is(string->keys[0], "types"))
		return report(finder, REFERENCE_MODULE, "%s", string->keys[1].data) ?:
			       report_class(finder, REFERENCE_TOP_FILE, value);
	if (lies_under(string, "auto_map") ||
	    (lies_under(string, "custom_pipelines") && lies_under(string, "impl")))
		return report_class(finder, REFERENCE_FILE, value);
	if ((lies_under(string, "configuration_files") ||
	     lies_under(string, "fast_tokenizer_files")) &&
	    has_suffix(value, ".json"))
		return report(finder, REFERENCE_FILE, "%s", value);
	if ((lies_under(string, "weight_map") && has_suffix(finder->name, ".index.json")) ||
	    (!strcmp(finder->name, "speaker_embeddings_path.json") && has_suffix(value, ".npy")))
		return report(finder, REFERENCE_FILE, "%s", value);
	return 0;
}

/* ---- Python ---- */

static size_t name_length(const char *at, const char *also)
{
	size_t len = 0;

	while (isalnum((unsigned char)at[len]) || at[len] == '_' || at[len] & 0x80 ||
	       (at[len] && strchr(also, at[len])))
		len++;
	return len;
}

/* What follows a word that comes next on the line; NULL if another does. */
static const char *after_word(const char *at, const char *word)
{
	at += strspn(at, BLANK);
	if (name_length(at, "") != strlen(word) || strncmp(at, word, strlen(word)) != 0)
		return NULL;
	return at + strlen(word) + strspn(at + strlen(word), BLANK);
}

/* `module` is a path that ends in a slash, or is empty. Each name may be a module under it. */
static int report_names(struct finder *finder, const char *module, const char *at, const char **end)
{
	*end = at + strcspn(at, *at == '(' ? ")" : "\n#;");
	while (at < *end) {
		size_t len = name_length(at, "");

		if (len)
			TRY(report(finder, REFERENCE_FILE, "%s%.*s.py", module, (int)len, at));
		at += *at == '#' ? strcspn(at, "\n") : MAX(len, 1);
	}
	return 0;
}

/* Follows `from .a.b import c`. Only relative imports can reach a model's own files. */
static int scan_import(struct finder *finder, const char *line, const char **end)
{
	const char *at = after_word(line, "from");
	char module[PATH_MAX] = "";
	size_t len = 0, step;

	*end = line;
	if (!at || *at++ != '.' || name_length(at, ".") > sizeof(module) / 4)
		return 0;
	for (; *at == '.'; at++)
		len += (size_t)sprintf(module + len, "../");
	for (; (step = name_length(at, "")); at += step + (at[step] == '.')) {
		len += (size_t)sprintf(module + len, "%.*s/", (int)step, at);
		TRY(report(finder, REFERENCE_FILE, "%.*s.py", (int)len - 1, module));
		TRY(report(finder, REFERENCE_FILE, "%s__init__.py", module));
	}
	at = after_word(at, "import");
	return at ? report_names(finder, module, at, end) : 0;
}

static int scan_assignment(struct finder *finder, const char *text, const char *name, size_t len,
			   int depth);

/* Reports the strings of an expression. With `depth`, also those of the constants in it. */
static int scan_value(struct finder *finder, const char *text, const char *at, int depth)
{
	const char *end = at + strnlen(at, MAX_TABLE);

	for (int open = 0; at < end && (open > 0 || !strchr("\r\n", *at));) {
		size_t len = name_length(at, "");

		if (*at == '"' || *at == '\'') {
			char name[NAME_MAX + 1];

			len = strcspn(at + 1, *at == '"' ? "\"\n" : "'\n");
			snprintf(name, sizeof(name), "%.*s", (int)len, at + 1);
			if (len <= NAME_MAX && *name != '.' && !format_is_description(name))
				TRY(report(finder, REFERENCE_FILE, "%s", name));
			len += 2;
		} else if (*at == '#') {
			len = strcspn(at, "\r\n");
		} else if (len && depth && finder->names++ < MAX_NAMES) {
			TRY(scan_assignment(finder, text, at, len, depth - 1));
		}
		open += !!strchr("{[(", *at) - !!strchr("}])", *at);
		at += MIN(MAX(len, 1), (size_t)(end - at));
	}
	return 0;
}

/* Follows the lines that begin with `name =` or `name: type =`. */
static int scan_assignment(struct finder *finder, const char *text, const char *name, size_t len,
			   int depth)
{
	for (const char *at = text; *at; at += strcspn(at, "\r\n")) {
		at += strspn(at, BLANK "\r\n");
		if (name_length(at, "") != len || strncmp(at, name, len) != 0)
			continue;
		at += len + strspn(at + len, BLANK);
		at += *at == ':' ? strcspn(at, "=\r\n") : 0;
		if (*at == '=' && finder->names++ < MAX_NAMES)
			TRY(scan_value(finder, text, at + 1, depth));
	}
	return 0;
}

static int scan_python(struct finder *finder, const char *text)
{
	/* The table of the files that transformers gives to a model's own tokenizer. */
	static const char table[] = "vocab_files_names";

	for (const char *at = text; *at; at += strspn(at, "\r\n")) {
		TRY(scan_import(finder, at, &at));
		at += strcspn(at, "\r\n");
	}
	return scan_assignment(finder, text, table, strlen(table), 2);
}

bool may_have_references(const char *name)
{
	static const char *const globs[] = { "*.py",
					     "*.index.json",
					     "config.json",
					     "config.*.json",
					     "modules.json",
					     "*processor_config.json",
					     "router_config.json",
					     "speaker_embeddings_path.json",
					     "tokenizer_config.json" };

	for (size_t i = 0; i < COUNT_OF(globs); i++)
		if (glob_matches(globs[i], name))
			return true;
	return false;
}

int references_find(const char *name, struct buf *text, reference_fn found, void *arg,
		    struct ckptfs_error *fault)
{
	struct finder finder = { .name = basename(name), .found = found, .arg = arg };

	if (has_suffix(name, ".py"))
		return scan_python(&finder, text->data + bom_length(text->data));
	if (json_each_string((struct json_text){ text->data, text->len }, visit_string, &finder,
			     fault) == 0)
		return 0;
	return finder.rc ?: REFERENCES_DAMAGED;
}
