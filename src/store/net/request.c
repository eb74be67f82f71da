#include "store/net/request.h"

void http_add_header(struct buf *headers, const char *name, const char *value)
{
	size_t at = headers->len;

	buf_printf(headers, "%s: %s\n", name, value);
	for (; at + 1 < headers->len; at++)
		if (headers->data[at] == '\n' || headers->data[at] == '\r')
			headers->data[at] = ' ';
}

void http_request_unprepare(struct http_request *request)
{
	buf_free(&request->url);
	buf_free(&request->headers);
	buf_free(&request->secrets);
	buf_free(&request->ca_file);
}

void http_request_free(struct http_request *request)
{
	http_request_unprepare(request);
	buf_free(&request->location);
	http_reply_free(&request->reply);
	request->received = request->not_before = 0;
	request->rc = 0;
	request->tries = request->redirects = 0;
	request->ended = false;
}

void http_requests_free(struct http_requests *requests)
{
	for (size_t i = 0; i < requests->count; i++)
		http_request_free(&requests->items[i]);
	free(requests->items);
}

int http_refusal(const struct http_request *request, const char *cause, struct ckptfs_error *err)
{
	int status = request->reply.status, code = EIO;
	const char *meaning = "the server refused the request";
	bool passes = status == 408 || status == 429 || (status >= 500 && status != 501);

	if (status == 404 || status == 410) {
		code = ENOENT;
		meaning = strerror(ENOENT);
	} else if (status == 401 || status == 403) {
		code = EACCES;
		meaning = strerror(EACCES);
	} else if (status == 412) {
		code = ESTALE;
		meaning = cause = "changed after the checkpoint was opened";
	} else if (passes) {
		meaning = status == 429 || status == 503 ? "the server is busy, or throttles us" :
							   "the server failed";
	}
	error_format(err, code, "%s: %s (HTTP %d)", request->name, *cause ? cause : meaning,
		     status);
	return passes ? HTTP_AGAIN : -code;
}

int http_judge(struct http_request *request, struct ckptfs_error *err)
{
	return http_refusal(request, "", err);
}
