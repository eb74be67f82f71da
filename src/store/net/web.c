/* https:// and http://. A URL's password and query are secrets, and are no part of its path. */
#include "store/net/libraries.h"
#include "store/net/memo.h"
#include "store/net/remote.h"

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
	if (query) {
		char *end = query;

		while (end[-1] == '/')
			end--;
		*end = '\0';
		memo_put(MEMO_LASTING, "query", url, query + 1, strlen(query + 1));
	}
	return 0;
}

static int prepare(struct http_request *request, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf query = { 0 }, password = { 0 };
	AUTO_FREE char *path = strdup(request->name);

	if (!path)
		return error_no_memory(err);
	while (!memo_read(MEMO_LASTING, "query", path, 0, &query) && path_to_parent(path))
		continue;
	path[url_origin_len(path)] = '\0';
	if (memo_read(MEMO_LASTING, "password", path, 0, &password))
		http_add_header(&request->secrets, "Authorization", password.data);
	/* Only what no URL may hold is encoded: the rest is as the user spelt it, or signed it. */
	buf_puts(&request->url, path);
	url_encode(&request->url, request->name + strlen(path), "%/:@!$&'()*+,;=");
	if (query.len)
		buf_printf(&request->url, "?%s", query.data);
	return 0;
}

#define WEB_SERVICE(name)                                                                        \
	{                                                                                        \
		.backend = { REMOTE_CALLS, .scheme = (name), .is_encoded = true, .clean = clean, \
			     .top_len = url_origin_len },                                        \
		.prepare = prepare, .judge = http_judge, .follows = true                         \
	}

const struct service service_https = WEB_SERVICE("https"), service_http = WEB_SERVICE("http");
