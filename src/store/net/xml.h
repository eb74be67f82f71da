/* S3's and STS's XML, which has no attributes that matter. */
#pragma once

#include "base/arena.h"
#include "base/buf.h"

/* A document's elements, in the order in which they end. */
struct xml {
	ARRAY(struct xml_element {
		const char *name;
		char *text; /* what follows its last child */
	}) elements;
	struct arena arena;
};

/* -EPROTO, and no message, unless it is well-formed. The libraries must be loaded. */
int xml_parse(struct xml *xml, const struct buf *text);
/* The text of the first element of that name; "" if there is none. */
const char *xml_text(const struct xml *xml, const char *name);
void xml_free(struct xml *xml);
