/* A server's reply, as lines of a head, an empty line and a body, given to all that reads one. */
#include "fuzz.h"
#include "store/net/aws.h"
#include "store/net/hub.h"
#include "store/net/libraries.h"
#include "store/net/s3.h"

static void read_listings(const struct http_reply *reply)
{
	CLEANUP(objects_free) struct objects found = { 0 };
	CLEANUP(buf_free) struct buf next = { 0 };
	struct ckptfs_error err;

	s3_parse_page(&reply->body, "m/", &next, &found, &err);
	hub_parse_page(reply, &next, &found, &err);
	for (size_t i = 0; i < found.all.count; i++)
		if (strchr(found.all.items[i].name, '/') || !strcmp(found.all.items[i].name, ".."))
			abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	CLEANUP(http_request_free)
	struct http_request request = s3_request("s3://bucket/m", NULL, NULL);
	const char *at = (const char *)data, *end = at + size, *next;
	struct http_reply *reply = &request.reply;
	struct aws_credentials credentials;
	struct ckptfs_error err;
	struct object object;

	if (libraries_load("", &err))
		abort();
	for (; (next = memchr(at, '\n', (size_t)(end - at))) && next > at; at = next + 1)
		http_reply_add_line(reply, at, (size_t)(next - at));
	at += next != NULL;
	buf_add(&reply->body, at, (size_t)(end - at));

	http_reply_check_range(reply, "input", 0, 100, &err);
	http_reply_pause(reply);
	object_set_version(&object, http_reply_header(reply, "ETag"), true);
	service_s3.judge(&request, &err);
	service_hub.judge(&request, &err);
	aws_parse_credentials(&reply->body, &credentials, &err);
	read_listings(reply);
	return 0;
}
