/* The small texts of the web: URLs, times, XML, and the settings that users keep. */
#pragma once

#include "base/arena.h"
#include "base/buf.h"

/* Appends text with %XX for all but letters, digits, "-._~" and the characters in `plain`. */
void url_encode(struct buf *out, const char *text, const char *plain);
/* In place. False if it would hold a NUL. */
bool url_decode(char *text, bool plus_is_space);
/* The length of "SCHEME://HOST:PORT". */
size_t url_origin_len(const char *url);

/* Seconds since 1970 from "2024-05-06T07:08:09Z", with any fraction or zone; 0 if it is none. */
int64_t parse_iso_time(const char *text);

/* An environment variable; NULL if it is unset or empty. */
const char *setting(const char *name);
bool setting_is_on(const char *name);
/* Appends a path, in which a leading "~" stands for the user's home. */
void add_expanded(struct buf *out, const char *path);
/* Appends a small file's text, without white space at its end. The path is expanded. */
int read_setting_file(const char *path, struct buf *out, struct ckptfs_error *err);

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
