#include "store/net/text.h"

#include <ctype.h>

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
