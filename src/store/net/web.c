#include "store/net/web.h"

#include <stdatomic.h>
#include <stdio.h>

#include "store/net/libraries.h"
#include "store/net/memo.h"
#include "store/net/remote.h"

#define MARK "query-"

static size_t mark_len(const char *at)
{
	size_t len = strlen(MARK);

	if (strncmp(at, MARK, len) != 0)
		return 0;
	len += strspn(at + len, "0123456789");
	return at[len] == '@' ? len + 1 : 0;
}

static void note_query(char *url, const char *host, char *query)
{
	static atomic_uint count;
	char *start = strstr(url, "://") + 3, *end = query++, mark[CLEAN_ROOM];
	size_t len, query_len = strlen(query);
	unsigned number;

	if (!memo_get(MEMO_LASTING, "query number", query, 0, &number, sizeof(number))) {
		number = ++count;
		memo_put(MEMO_LASTING, "query number", query, &number, sizeof(number));
	}
	while (end[-1] == '/')
		end--;
	*end = '\0';
	len = (size_t)snprintf(mark, sizeof(mark), MARK "%u@", number);
	memmove(start + len, host, (size_t)(query - host) + query_len);
	memcpy(start, mark, len);
	memo_put(MEMO_LASTING, "query", url, start + len + (query - host), query_len);
}

static int note_password(char *url, char *host, char *at_sign, struct ckptfs_error *err)
{
	AUTO_FREE char *user = strndup(host, (size_t)(at_sign - host)), *origin = NULL;
	CLEANUP(buf_free) struct buf header = { 0 };
	char *coded;

	memmove(host, at_sign + 1, strlen(at_sign + 1) + 1);
	origin = strndup(url, url_origin_len(url));
	TRY(libraries_load(origin ?: "", err));
	buf_puts(&header, "Basic ");
	if (user && !url_decode(user, false))
		return error_set(err, EINVAL, "the password in a URL holds a NUL");
	coded = user ? buf_extend(&header, 4 * div_up(strlen(user), 3)) : NULL;
	if (!origin || !coded)
		return error_no_memory(err);
	lib.EVP_EncodeBlock((uint8_t *)coded, (uint8_t *)user, (int)strlen(user));
	memo_put(MEMO_LASTING, "password", origin, header.data, header.len);
	return 0;
}

static int clean(char *url, struct ckptfs_error *err)
{
	char *host = strstr(url, "://") + 3, *query, *at_sign, *colon;

	host += mark_len(host);
	at_sign = memrchr(host, '@', strcspn(host, "/?#"));
	if (at_sign)
		TRY(note_password(url, host, at_sign, err));
	/* A password with a slash in it would be taken for a port and a path. */
	colon = memrchr(host, ':', strcspn(host, "/?#"));
	if (!strcspn(host, "/?#") ||
	    (colon && *host != '[' && !strchr("/?#", colon[1 + strspn(colon + 1, "0123456789")])))
		return error_set(err, EINVAL, "a URL has no host, or a port that is not a number");
	*strchrnul(host, '#') = '\0';
	query = strchr(host, '?');
	if (query)
		note_query(url, host, query);
	return 0;
}

static void encode(struct buf *url, const char *name)
{
	url_encode(url, name, "/");
}

static int prepare(struct http_request *request, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf query = { 0 }, password = { 0 };
	AUTO_FREE char *path = strdup(request->name);
	char *host;

	if (!path)
		return error_no_memory(err);
	while (!memo_read(MEMO_LASTING, "query", path, 0, &query) &&
	       backend_to_parent(&service_https.backend, path))
		continue;
	path[url_origin_len(path)] = '\0';
	host = strstr(path, "://") + 3;
	memmove(host, host + mark_len(host), strlen(host + mark_len(host)) + 1);
	if (memo_read(MEMO_LASTING, "password", path, 0, &password))
		http_add_header(&request->secrets, "Authorization", password.data);
	/* Only what no URL may hold is encoded: the rest is as the user spelt it, or signed it. */
	buf_puts(&request->url, path);
	url_encode(&request->url, request->name + url_origin_len(request->name), "%/:@!$&'()*+,;=");
	if (query.len)
		buf_printf(&request->url, "?%s", query.data);
	return 0;
}

#define WEB_SERVICE(name)                                                                      \
	{                                                                                      \
		.backend = { REMOTE_CALLS, .scheme = (name), .encode = encode, .clean = clean, \
			     .top_len = url_origin_len },                                      \
		.prepare = prepare, .judge = http_judge, .follows = true                       \
	}

const struct service service_https = WEB_SERVICE("https"), service_http = WEB_SERVICE("http");
