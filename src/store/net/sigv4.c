/*
 * AWS Signature Version 4. libcurl's own signs some queries wrongly, such as those with a
 * continuation token.
 */
#include <stdio.h>

#include "base/options.h"
#include "store/net/aws.h"
#include "store/net/libraries.h"
#include "store/net/text.h"

#define DIGEST_SIZE 32
#define MAX_HASHED_BODY MIB /* a larger one would be read twice */

struct hex {
	char text[2 * DIGEST_SIZE + 1];
};

static struct hex hex_of(const uint8_t *digest)
{
	struct hex hex;

	for (size_t i = 0; i < DIGEST_SIZE; i++)
		snprintf(hex.text + 2 * i, 3, "%02x", digest[i]);
	return hex;
}

static struct hex hash_of(const void *data, size_t len)
{
	uint8_t digest[DIGEST_SIZE] = { 0 };

	lib.EVP_Digest(data ?: "", len, digest, NULL, lib.EVP_sha256(), NULL);
	return hex_of(digest);
}

/* By name, which ends where the value begins. */
static int compare_pairs(const void *left, const void *right)
{
	const char *a = *(char *const *)left, *b = *(char *const *)right;
	size_t a_len = strcspn(a, "=:"), b_len = strcspn(b, "=:");

	return memcmp(a, b, MIN(a_len, b_len)) ?: COMPARE(a_len, b_len) ?: strcmp(a, b);
}

/* Cuts `text` up. */
static int sort_pairs(char *text, const char *separator, struct string_list *pairs)
{
	for (const char *pair; (pair = strsep(&text, separator));)
		if (*pair)
			TRY(string_list_add(pairs, pair));
	if (pairs->count)
		qsort(pairs->items, pairs->count, sizeof(*pairs->items), compare_pairs);
	return 0;
}

static void add_target(struct buf *out, const char *url)
{
	CLEANUP(string_list_free) struct string_list pairs = { 0 };
	AUTO_FREE char *copy = strdup(url + url_origin_len(url));
	char *query = copy, *path = strsep(&query, "?");

	out->failed |= !copy || sort_pairs(query, "&", &pairs);
	buf_printf(out, "%s\n", path && *path ? path : "/");
	for (size_t i = 0; i < pairs.count; i++)
		buf_printf(out, "%s%s%s", i ? "&" : "", pairs.items[i],
			   strchr(pairs.items[i], '=') ? "" : "=");
	buf_puts(out, "\n");
}

static void add_headers(struct buf *out, struct buf *names, const struct http_request *request)
{
	CLEANUP(string_list_free) struct string_list pairs = { 0 };
	CLEANUP(buf_free) struct buf all = { 0 };
	bool in_name = true;

	buf_printf(&all, "%s%s", request->secrets.data ?: "", request->extra ?: "");
	for (size_t i = 0; i < all.len; i++) {
		in_name = all.data[i] == '\n' || (in_name && all.data[i] != ':');
		if (in_name && all.data[i] >= 'A' && all.data[i] <= 'Z')
			all.data[i] += 'a' - 'A';
	}
	out->failed |= all.failed || sort_pairs(all.data, "\n", &pairs);
	for (size_t i = 0; i < pairs.count; i++) {
		char *value = pairs.items[i], *name = strsep(&value, ":");

		buf_printf(out, "%s:%s\n", name, value ? value + strspn(value, " ") : "");
		buf_printf(names, "%s%s", i ? ";" : "", name);
	}
}

static struct hex signature_of(const char *secret, const char *scope, const struct buf *text)
{
	uint8_t key[sizeof(((struct aws_credentials *)0)->secret) + 4], next[DIGEST_SIZE] = { 0 };
	int key_len = snprintf((char *)key, sizeof(key), "AWS4%s", secret);

	/* Each part of the scope narrows the key. */
	for (size_t len; *scope; scope += len + !!scope[len], key_len = DIGEST_SIZE) {
		len = strcspn(scope, "/");
		lib.HMAC(lib.EVP_sha256(), key, key_len, (const uint8_t *)scope, len, next, NULL);
		memcpy(key, next, DIGEST_SIZE);
	}
	lib.HMAC(lib.EVP_sha256(), key, key_len, (uint8_t *)text->data, text->len, next, NULL);
	return hex_of(next);
}

int aws_sign(struct http_request *request, const struct aws_credentials *credentials,
	     const char *service, const char *region, int64_t now, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf canonical = { 0 }, names = { 0 }, scope = { 0 }, text = { 0 };
	struct hex payload = { "UNSIGNED-PAYLOAD" };
	const char *url = request->url.data, *host;
	char stamp[32];

	TRY(buf_check(&request->url, err));
	if (!*credentials->key)
		return 0;
	if (request->body_size <= MAX_HASHED_BODY)
		payload = hash_of(request->body, request->body_size);
	strftime(stamp, sizeof(stamp), "%Y%m%dT%H%M%SZ",
		 gmtime_r(&(time_t){ now }, &(struct tm){ 0 }));
	host = strstr(url, "://") ? strstr(url, "://") + 3 : url;
	buf_printf(&request->secrets, "Host: %.*s\n", (int)(url + url_origin_len(url) - host),
		   host);
	http_add_header(&request->secrets, "X-Amz-Content-SHA256", payload.text);
	http_add_header(&request->secrets, "X-Amz-Date", stamp);
	if (*credentials->token)
		http_add_header(&request->secrets, "X-Amz-Security-Token", credentials->token);

	buf_printf(&canonical, "%s\n", request->method ?: "GET");
	add_target(&canonical, url);
	add_headers(&canonical, &names, request);
	buf_printf(&canonical, "\n%s\n%s", names.data ?: "", payload.text);
	buf_printf(&scope, "%.8s/%s/%s/aws4_request", stamp, region, service);
	if (canonical.failed || names.failed || scope.failed)
		return error_no_memory(err);
	buf_printf(&text, "AWS4-HMAC-SHA256\n%s\n%s\n%s", stamp, scope.data,
		   hash_of(canonical.data, canonical.len).text);
	TRY(buf_check(&text, err));
	canonical.len = 0;
	buf_printf(&canonical, "AWS4-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, Signature=%s",
		   credentials->key, scope.data, names.data,
		   signature_of(credentials->secret, scope.data, &text).text);
	TRY(buf_check(&canonical, err));
	http_add_header(&request->secrets, "Authorization", canonical.data);
	return 0;
}
