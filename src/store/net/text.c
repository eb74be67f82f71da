#include "store/net/text.h"

#include <ctype.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>

#include "store/file.h"
#include "store/net/libraries.h"

#define MAX_SETTING_FILE (4 * MIB)
#define ALPHANUMERIC "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

void url_encode(struct buf *out, const char *text, const char *plain)
{
	for (; *text; text++) {
		if (strchr(ALPHANUMERIC "-._~", *text) || strchr(plain, *text))
			buf_add(out, text, 1);
		else
			buf_printf(out, "%%%02X", (unsigned char)*text);
	}
}

bool url_decode(char *text, bool plus_is_space)
{
	for (const char *at = text; *at; at++, text++) {
		if (*at == '%' && isxdigit((unsigned char)at[1]) &&
		    isxdigit((unsigned char)at[2])) {
			*text = (char)strtoul((char[]){ at[1], at[2], '\0' }, NULL, 16);
			at += 2;
			if (!*text)
				return false;
		} else {
			*text = (char)(*at == '+' && plus_is_space ? ' ' : *at);
		}
	}
	*text = '\0';
	return true;
}

size_t url_origin_len(const char *url)
{
	const char *host = strstr(url, "://");

	host = host ? host + 3 : url;
	return (size_t)(host - url) + strcspn(host, "/?#");
}

int64_t parse_iso_time(const char *text)
{
	struct tm time = { 0 }, zone = { 0 };
	const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &time);

	if (!rest)
		return 0;
	strptime(rest + strspn(rest, ".0123456789"), "%z", &zone);
	return timegm(&time) - zone.tm_gmtoff;
}

const char *setting(const char *name)
{
	const char *value = secure_getenv(name);

	return value && *value ? value : NULL;
}

bool setting_is_on(const char *name)
{
	const char *value = setting(name) ?: "";

	return !strcmp(value, "1") || !strcasecmp(value, "true") || !strcasecmp(value, "yes") ||
	       !strcasecmp(value, "on");
}

void add_expanded(struct buf *out, const char *path)
{
	const char *home = setting("HOME");
	struct passwd user, *known = NULL;
	char room[4096];

	if (strncmp(path, "~/", 2) != 0) {
		buf_puts(out, path);
		return;
	}
	if (!home)
		getpwuid_r(geteuid(), &user, room, sizeof(room), &known);
	buf_printf(out, "%s%s", known ? known->pw_dir : home ?: "", path + 1);
}

int read_setting_file(const char *path, struct buf *out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf whole = { 0 };
	AUTO_CLOSE int fd = -1;
	char part[4096];
	ssize_t got = 0;

	add_expanded(&whole, path);
	TRY(buf_check(&whole, err));
	fd = file_open_path(whole.data);
	buf_puts(out, "");
	while (fd >= 0 && out->len < MAX_SETTING_FILE &&
	       (got = TEMP_FAILURE_RETRY(read(fd, part, sizeof(part)))) > 0)
		buf_add(out, part, (size_t)got);
	if (fd < 0 || got)
		return error_set(err, got > 0 ? EFBIG : errno, "%s: %s", whole.data,
				 strerror(got > 0 ? EFBIG : errno));
	while (out->len && isspace((unsigned char)out->data[out->len - 1]))
		out->data[--out->len] = '\0';
	return buf_check(out, err);
}

struct xml_reading {
	struct xml *xml;
	struct buf text;
};

static void begin_element(void *arg, const char *name, const char **attributes)
{
	(void)name, (void)attributes;
	((struct xml_reading *)arg)->text.len = 0;
}

static void add_text(void *arg, const char *text, int len)
{
	buf_add(&((struct xml_reading *)arg)->text, text, (size_t)len);
}

static void end_element(void *arg, const char *name)
{
	struct xml_reading *reading = arg;
	struct xml *xml = reading->xml;
	struct xml_element element = { arena_copy(&xml->arena, name, strlen(name)),
				       arena_copy(&xml->arena, reading->text.data ?: "",
						  reading->text.len) };
	struct xml_element *place =
		element.name && element.text ? ARRAY_PUSH(&xml->elements) : NULL;

	if (place)
		*place = element;
	reading->text.failed |= !place;
	reading->text.len = 0;
}

int xml_parse(struct xml *xml, const struct buf *text)
{
	struct xml_reading reading = { .xml = xml };
	XML_Parser parser;
	int rc;

	/* Without entities of its own, a document cannot expand. */
	if (!text->len || text->len > INT_MAX || strlen(text->data) != text->len ||
	    strstr(text->data, "<!DOCTYPE"))
		return -EPROTO;
	parser = lib.XML_ParserCreate("UTF-8");
	if (!parser)
		return -ENOMEM;
	lib.XML_SetUserData(parser, &reading);
	lib.XML_SetElementHandler(parser, begin_element, end_element);
	lib.XML_SetCharacterDataHandler(parser, add_text);
	rc = lib.XML_Parse(parser, text->data, (int)text->len, true) == XML_STATUS_OK ? 0 : -EPROTO;
	lib.XML_ParserFree(parser);
	if (reading.text.failed)
		rc = -ENOMEM;
	buf_free(&reading.text);
	return rc;
}

const char *xml_text(const struct xml *xml, const char *name)
{
	for (size_t i = 0; i < xml->elements.count; i++)
		if (!strcmp(xml->elements.items[i].name, name))
			return xml->elements.items[i].text;
	return "";
}

void xml_free(struct xml *xml)
{
	free(xml->elements.items);
	arena_free(&xml->arena);
}
