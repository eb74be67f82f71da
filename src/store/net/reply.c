#include "store/net/reply.h"

#include <ctype.h>

#define MAX_HEAD MIB
#define MAX_PAUSE_S 300 /* the period of the hub's limits */

void http_reply_free(struct http_reply *reply)
{
	buf_free(&reply->headers);
	buf_free(&reply->body);
	*reply = (struct http_reply){ 0 };
}

void http_reply_add_line(struct http_reply *reply, const char *line, size_t len)
{
	const char *space = memchr(line, ' ', len);
	char digits[4] = "";

	len = strnlen(line, len);
	while (len && isspace((unsigned char)line[len - 1]))
		len--;
	/* What came before was a proxy's answer, or "100 Continue". */
	if (len > 5 && !memcmp(line, "HTTP/", 5)) {
		http_reply_free(reply);
		if (space && space + 4 <= line + len)
			memcpy(digits, space + 1, 3);
		reply->status = (int)strtol(digits, NULL, 10);
	} else if (len && reply->headers.len < MAX_HEAD) {
		buf_add(&reply->headers, line, len);
		buf_add(&reply->headers, "", 1);
	}
}

const char *http_reply_header(const struct http_reply *reply, const char *name)
{
	size_t len = strlen(name);

	for (size_t at = 0; at < reply->headers.len;) {
		const char *line = reply->headers.data + at;

		if (!strncasecmp(line, name, len) && line[len] == ':')
			return line + len + 1 + strspn(line + len + 1, " \t");
		at += strlen(line) + 1;
	}
	return "";
}

/* Takes `before` and the number after it; HTTP_UNKNOWN_SIZE if that is not what comes. */
static uint64_t take_number(const char **at, const char *before)
{
	size_t len = strlen(before);
	uint64_t number;

	if (strncasecmp(*at, before, len) != 0 || !isdigit((unsigned char)(*at)[len]))
		return HTTP_UNKNOWN_SIZE;
	number = strtoull(*at + len, (char **)at, 10);
	return number > INT64_MAX ? HTTP_UNKNOWN_SIZE : number;
}

int http_reply_check_range(struct http_reply *reply, const char *name, uint64_t offset,
			   uint64_t end, struct ckptfs_error *err)
{
	const char *range = http_reply_header(reply, "Content-Range");
	const char *length = http_reply_header(reply, "Content-Length");
	const char *encoding = http_reply_header(reply, "Content-Encoding");
	uint64_t first, last;

	/* S3 repeats the encodings of an upload that describe no content. */
	if (strcasestr(encoding, "gzip") || !strcasecmp(encoding, "br") ||
	    !strcasecmp(encoding, "zstd") || !strcasecmp(encoding, "deflate"))
		return error_set(err, EPROTO, "%s: the server sends it in the encoding '%s'", name,
				 encoding);
	/* Some servers answer a range with 200. Without Content-Range, that is the whole. */
	if (!*range && reply->status != 206) {
		reply->total = take_number(&length, "");
		if (!offset && (reply->total <= end || reply->total == HTTP_UNKNOWN_SIZE))
			return 0;
		return error_set(err, EPROTO,
				 "%s: the server ignores Range, so parts of it cannot be read",
				 name);
	}
	first = take_number(&range, "bytes ");
	last = take_number(&range, "-");
	reply->total = take_number(&range, "/");
	if (reply->total == HTTP_UNKNOWN_SIZE || first != offset || last < first ||
	    last >= MIN(end, reply->total))
		return error_set(err, EPROTO,
				 "%s: the server sent another range than was asked for", name);
	return 0;
}

uint64_t http_reply_pause(const struct http_reply *reply)
{
	const char *after = http_reply_header(reply, "Retry-After");
	const char *reset = strstr(http_reply_header(reply, "RateLimit"), ";t=");
	uint64_t seconds = take_number(&after, "");

	if (seconds == HTTP_UNKNOWN_SIZE && reset && reply->status == 429)
		seconds = take_number(&reset, ";t=");
	return seconds == HTTP_UNKNOWN_SIZE ? 0 : MIN(seconds, MAX_PAUSE_S) * NS_PER_S;
}
