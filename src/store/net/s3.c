#include "store/net/s3.h"

#include <stdatomic.h>
#include <stdio.h>

#include "store/look.h"
#include "store/net/aws.h"
#include "store/net/libraries.h"
#include "store/net/memo.h"
#include "store/net/remote.h"
#include "store/net/settings.h"
#include "store/net/xml.h"

#define BRIEF_TRIES 3
#define PREFIX "s3://"
#define HOST_NAME "abcdefghijklmnopqrstuvwxyz0123456789-"
#define BUCKET_NAME HOST_NAME "ABCDEFGHIJKLMNOPQRSTUVWXYZ._"

/* How far the server's clock is ahead, once it has complained. */
static _Atomic int64_t skew;

static int clean(char *path, struct ckptfs_error *err)
{
	const char *bucket = path + strlen(PREFIX);
	size_t len = strspn(bucket, BUCKET_NAME);

	/* What stands in its place may be a secret. */
	if (!len || len > 255 || *bucket == '.' || (bucket[len] && bucket[len] != '/'))
		return error_set(
			err, EINVAL,
			"an S3 URL is s3://BUCKET/KEY, where BUCKET has only letters, digits "
			"and '.-_'; credentials do not go in it");
	return 0;
}

static size_t top_len(const char *path)
{
	return strlen(PREFIX) + strcspn(path + strlen(PREFIX), "/");
}

static const char *key_of(const char *path)
{
	return path + top_len(path) + !!path[top_len(path)];
}

struct place {
	char bucket[256], region[64];
};

/* The region that the server has named for the bucket, or else the user's. */
static struct place place_of(const char *path, const struct aws_profiles *profiles)
{
	struct place place;

	snprintf(place.bucket, sizeof(place.bucket), "%.*s", (int)(top_len(path) - strlen(PREFIX)),
		 path + strlen(PREFIX));
	snprintf(place.region, sizeof(place.region), "%s", aws_region(profiles));
	memo_get(MEMO_LASTING, "region", place.bucket, 0, place.region, sizeof(place.region));
	return place;
}

/* At AWS the bucket is a part of the host's name, if a certificate can cover that. */
static void add_url(struct http_request *request, const struct aws_profiles *profiles,
		    const struct place *place)
{
	const char *style = aws_value(profiles, profiles->chosen, "s3.addressing_style") ?: "auto";
	CLEANUP(buf_free) struct buf endpoint = { 0 };
	bool is_custom = aws_add_endpoint(profiles, "s3", place->region, &endpoint);
	const char *base = endpoint.data ?: "", *host = strstr(base, "://");
	const char *key = key_of(request->name);

	request->url.failed |= endpoint.failed;
	if (host && !place->bucket[strspn(place->bucket, HOST_NAME)] &&
	    (is_custom ? !strcmp(style, "virtual") : strcmp(style, "path") != 0))
		buf_printf(&request->url, "%.*s://%s.%s/", (int)(host - base), base, place->bucket,
			   host + 3);
	else
		buf_printf(&request->url, "%s/%s%s", base, place->bucket, *key ? "/" : "");
	url_encode(&request->url, key, "/");
	if (request->query)
		buf_printf(&request->url, "?%s", request->query);
}

static int sign(struct http_request *request, struct ckptfs_error *err)
{
	CLEANUP(aws_profiles_free) struct aws_profiles profiles = { 0 };
	struct aws_credentials credentials;
	const char *ca_file, *tries;
	struct place place;
	uint64_t most = 0;

	TRY(aws_profiles_read(&profiles, err));
	TRY(aws_find_credentials(&profiles, &credentials, err));
	ca_file = aws_setting(&profiles, "AWS_CA_BUNDLE", "ca_bundle");
	if (ca_file)
		add_expanded(&request->ca_file, ca_file);
	tries = aws_setting(&profiles, "AWS_MAX_ATTEMPTS", "max_attempts");
	if (tries)
		TRY(parse_number("AWS_MAX_ATTEMPTS", tries, 1, 1000, &most, err));
	request->max_tries = (unsigned)most;
	place = place_of(request->name, &profiles);
	add_url(request, &profiles, &place);
	return aws_sign(request, &credentials, "s3", place.region, time(NULL) + skew, err);
}

static int prepare(struct http_request *request, struct ckptfs_error *err)
{
	return error_prefix(err, sign(request, err), "%s", request->name);
}

/* True if the server has named a region other than the one that the request was signed for. */
static bool learn_region(const struct http_request *request, const char *region)
{
	const char *secrets = request->secrets.data ?: "";
	struct place place = { 0 };
	char scope[80];

	if (!*region || strlen(region) >= sizeof(place.region) || region[strspn(region, HOST_NAME)])
		return false;
	snprintf(scope, sizeof(scope), "/%s/s3/", region);
	if (strstr(secrets, scope) || (!*secrets && request->reply.status / 100 != 3))
		return false;
	place = place_of(request->name, &(struct aws_profiles){ .chosen = "" });
	snprintf(place.region, sizeof(place.region), "%s", region);
	memo_put(MEMO_LASTING, "region", place.bucket, place.region, sizeof(place.region));
	return true;
}

static void add_signer(struct buf *cause, const struct http_request *request)
{
	CLEANUP(aws_profiles_free) struct aws_profiles profiles = { 0 };
	struct aws_credentials credentials;

	if (!request->secrets.len)
		buf_puts(cause, "; no AWS credentials were found, so the request was not signed");
	else if (aws_profiles_read(&profiles, NULL) == 0 &&
		 aws_find_credentials(&profiles, &credentials, NULL) == 0)
		buf_printf(cause, "; the credentials are those of %s", credentials.origin);
}

static bool is_one_of(const char *code, const char *list)
{
	const char *at = *code ? strstr(list, code) : NULL;

	return at && at > list && at[-1] == ' ' && at[strlen(code)] == ' ';
}

/* Other elements of an error quote the request, token and all. */
int s3_judge(struct http_request *request, struct ckptfs_error *err)
{
	const struct http_reply *reply = &request->reply;
	const char *region = http_reply_header(reply, "X-Amz-Bucket-Region"), *code;
	CLEANUP(buf_free) struct buf cause = { 0 };
	CLEANUP(xml_free) struct xml xml = { 0 };
	bool may_pass;
	int rc;

	xml_parse(&xml, &reply->body);
	code = xml_text(&xml, "Code");
	if (reply->status / 100 == 2 && !*code)
		return 0;
	if (*code && strcmp(code, "NoSuchKey") != 0)
		buf_printf(&cause, "%.60s: %.200s", code, xml_text(&xml, "Message"));
	if (cause.len && cause.data[cause.len - 1] == '.')
		cause.len--;
	region = *region ? region : xml_text(&xml, "Region");
	may_pass = is_one_of(code, " RequestTimeout InternalError SlowDown ");
	if ((reply->status == 400 || reply->status / 100 == 3) && learn_region(request, region)) {
		may_pass = request->tries < 2;
	} else if (is_one_of(code, " RequestTimeTooSkewed RequestExpired ")) {
		time_t there = lib.curl_getdate(http_reply_header(reply, "Date"), NULL);

		skew = there > 0 ? there - time(NULL) : 0;
		may_pass = request->tries < 2;
	} else if (is_one_of(code, " ExpiredToken TokenRefreshRequired ")) {
		add_signer(&cause, request);
		aws_doubt_credentials();
		may_pass = request->tries < 6;
	} else if (reply->status == 403 && cause.len) {
		add_signer(&cause, request);
	}
	if (*region && is_one_of(code, " PermanentRedirect AuthorizationHeaderMalformed "))
		buf_printf(&cause, "; the bucket is in the region %.60s", region);
	buf_puts(&cause, "");
	rc = http_refusal(request, cause.failed ? "" : cause.data, err);
	return may_pass ? HTTP_AGAIN : rc;
}

static int add_entry(char *key, bool is_encoded, const char *prefix, struct object *object,
		     struct objects *found, struct ckptfs_error *err)
{
	size_t len;

	if (!key || (is_encoded && !url_decode(key, true)) ||
	    strncmp(key, prefix, strlen(prefix)) != 0 || object->size > INT64_MAX)
		return error_set(err, EPROTO, "the server lists a key that it cannot have");
	key += strlen(prefix);
	len = strlen(key);
	if (object->kind == OBJECT_FOLDER && len && key[len - 1] == '/')
		key[len - 1] = '\0';
	return objects_add(found, key, object, err);
}

int s3_parse_page(const struct buf *body, const char *prefix, struct buf *next,
		  struct objects *found, struct ckptfs_error *err)
{
	CLEANUP(xml_free) struct xml xml = { 0 };
	struct object object = { 0 };
	char *key = NULL;
	bool is_encoded;

	if (xml_parse(&xml, body) ||
	    strcmp(xml.elements.items[xml.elements.count - 1].name, "ListBucketResult") != 0)
		return error_set(err, EPROTO, "the server's answer is not S3's listing");
	is_encoded = !strcmp(xml_text(&xml, "EncodingType"), "url");
	for (size_t i = 0; i < xml.elements.count; i++) {
		const char *name = xml.elements.items[i].name;
		char *text = xml.elements.items[i].text;

		if (!strcmp(name, "Key") || !strcmp(name, "Prefix")) {
			key = text;
		} else if (!strcmp(name, "Size")) {
			object.size = strtoull(text, NULL, 10);
		} else if (!strcmp(name, "ETag")) {
			object_set_version(&object, text, true);
		} else if (!strcmp(name, "LastModified")) {
			object.mtime = parse_iso_time(text);
		} else if (!strcmp(name, "Contents") || !strcmp(name, "CommonPrefixes")) {
			object.kind = strcmp(name, "Contents") ? OBJECT_FOLDER : OBJECT_FILE;
			TRY(add_entry(TAKE(key), is_encoded, prefix, &object, found, err));
			object = (struct object){ 0 };
		}
	}
	next->len = 0;
	if (strcmp(xml_text(&xml, "IsTruncated"), "true") != 0)
		return 0;
	buf_puts(next, xml_text(&xml, "NextContinuationToken"));
	return next->len ? 0 : error_set(err, EPROTO, "the server's listing stops, with no way on");
}

static int list_page(const char *folder, struct buf *next, struct objects *found,
		     struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf prefix = { 0 }, query = { 0 };
	AUTO_FREE char *bucket = strndup(folder, top_len(folder));
	CLEANUP(http_request_free)
	struct http_request request = service_request(&service_s3, folder);
	int rc;

	buf_printf(&prefix, "%s%s", key_of(folder), *key_of(folder) ? "/" : "");
	buf_puts(&query, "list-type=2&delimiter=%2F&encoding-type=url&prefix=");
	url_encode(&query, prefix.data ?: "", "");
	if (next->len) {
		buf_puts(&query, "&continuation-token=");
		url_encode(&query, next->data, "");
	}
	if (!bucket || !prefix.data || prefix.failed || query.failed)
		return error_no_memory(err);
	request.name = bucket;
	request.query = query.data;
	rc = http_run(&request, 1, err);
	if (rc < 0 && err && !strncmp(err->message, bucket, strlen(bucket)))
		return error_set(err, -rc, "%s%s", folder, err->message + strlen(bucket));
	TRY(rc);
	return error_prefix(err, s3_parse_page(&request.reply.body, prefix.data, next, found, err),
			    "%s", folder);
}

struct http_request s3_request(const char *url, const char *method, const char *query)
{
	struct http_request request = service_request(&service_s3, url);

	request.method = method;
	request.query = query;
	return request;
}

static int prepare_briefly(struct http_request *request, struct ckptfs_error *err)
{
	TRY(prepare(request, err));
	request->max_tries = MIN(request->max_tries ?: BRIEF_TRIES, BRIEF_TRIES);
	return 0;
}

void s3_add_brief(struct http_requests *requests, struct http_request request, const void *arg)
{
	struct http_request *item = ARRAY_PUSH(requests);

	request.prepare = prepare_briefly;
	request.optional = true;
	request.arg = arg;
	if (item)
		*item = request;
}

int s3_remove(const struct string_list *urls, struct ckptfs_error *err)
{
	CLEANUP(http_requests_free) struct http_requests requests = { 0 };
	int rc;

	for (size_t i = 0; i < urls->count; i++)
		s3_add_brief(&requests, s3_request(urls->items[i], "DELETE", NULL), NULL);
	rc = http_run(requests.items, requests.count, err);
	look_afresh();
	for (size_t i = 0; i < requests.count && rc == 0; i++) {
		const struct http_request *request = &requests.items[i];

		if (request->rc < 0 && request->rc != -ENOENT)
			rc = error_set(err, -request->rc, "%s", request->error.message);
	}
	return rc == 0 && requests.count < urls->count ? error_no_memory(err) : rc;
}

const struct service service_s3 = {
	.backend = { REMOTE_CALLS, .scheme = "s3", .clean = clean, .top_len = top_len,
		     .remove = s3_remove },
	.prepare = prepare,
	.judge = s3_judge,
	.list_page = list_page,
};
