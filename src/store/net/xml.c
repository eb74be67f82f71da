#include "store/net/xml.h"

#include <limits.h>

#include "store/net/libraries.h"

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
