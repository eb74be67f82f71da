#include "store/net/attempt.h"

#include "store/net/session.h"
#include "store/net/text.h"

#define MAX_TRIES 10U /* their pauses add up to between 8 and 16 seconds */
#define FIRST_PAUSE (50 * NS_PER_MS)
#define LONGEST_PAUSE (5 * NS_PER_S)
#define MAX_REDIRECTS 10
#define MAX_BODY (64 * MIB)
#define REAL_PROGRESS (64 * KIB) /* an attempt that brings this much starts the count afresh */
#define CONNECT_TIME_S 10L
#define STALL_TIME_S 20L
#define STALL_BYTES_PER_S 256L

/* A straggler has been silent this long, or has taken several times what is usual. */
#define SILENCE NS_PER_S
#define LEAST_LATENESS (200 * NS_PER_MS)
#define LATENESS_FACTOR 3

/* Moving averages, in nanoseconds. Threads race on them, which costs only a sample. */
static _Atomic uint64_t usual_wait, usual_mib;

static bool is_success(const struct http_reply *reply)
{
	return reply->status / 100 == 2;
}

static size_t take_head(char *line, size_t one, size_t len, void *arg)
{
	struct attempt *attempt = arg;

	(void)one;
	attempt->answered = attempt->heard = now_ns();
	if (!attempt->is_admitted)
		http_reply_add_line(&attempt->reply, line, len);
	return len;
}

static int admit(struct attempt *attempt)
{
	struct http_request *request = attempt->request;

	if (attempt->is_admitted || !is_success(&attempt->reply))
		return 0;
	attempt->is_admitted = true;
	if (request->length)
		TRY(http_reply_check_range(&attempt->reply, request->name,
					   request->offset + attempt->first,
					   request->offset + request->length, &request->error));
	return request->admit ? request->admit(request, &attempt->reply, &request->error) : 0;
}

static void scatter(const struct http_request *request, uint64_t offset, const char *data,
		    size_t len)
{
	for (size_t i = 0; i < request->span_count; i++) {
		const struct span *span = &request->spans[i];
		uint64_t begin = MAX(offset, span->offset);
		uint64_t end = MIN(offset + len, span->offset + span->length);

		if (begin < end)
			memcpy(span->data + (begin - span->offset), data + (begin - offset),
			       end - begin);
	}
}

static int take_bytes(struct attempt *attempt, const char *data, size_t len)
{
	struct http_request *request = attempt->request;
	struct buf *body = &attempt->reply.body;
	bool in_range = request->length && is_success(&attempt->reply);

	TRY(admit(attempt));
	if (in_range && len > request->length - attempt->at)
		return error_set(&request->error, EPROTO,
				 "%s: the server ignores Range, so parts of it cannot be read",
				 request->name);
	if (in_range && request->spans) {
		scatter(request, request->offset + attempt->at, data, len);
		request->received = MAX(request->received, attempt->at + len);
	} else if (body->len + len <= MAX_BODY) {
		buf_add(body, data, len);
	} else {
		return error_set(&request->error, EPROTO,
				 "%s: the server's reply is larger than %s", request->name,
				 human_size(MAX_BODY).text);
	}
	attempt->at += in_range ? len : 0;
	return buf_check(body, &request->error);
}

static size_t take_body(char *data, size_t one, size_t len, void *arg)
{
	struct attempt *attempt = arg;

	(void)one;
	attempt->heard = now_ns();
	attempt->rc = take_bytes(attempt, data, len);
	return attempt->rc < 0 ? 0 : len;
}

static const char *target_of(const struct http_request *request)
{
	return request->location.len ? request->location.data : request->url.data;
}

static bool is_same_origin(const char *a, const char *b)
{
	return url_origin_len(a) == url_origin_len(b) && !strncasecmp(a, b, url_origin_len(a));
}

static int list_headers(struct attempt *attempt, const char *url, struct ckptfs_error *err)
{
	const struct http_request *request = attempt->request;
	CLEANUP(buf_free) struct buf lines = { 0 };

	/* The empty ones take away what libcurl would add. */
	buf_printf(&lines, "Expect:\nAccept-Encoding: identity\n%s%s%s%s", request->extra ?: "",
		   request->headers.data ?: "",
		   is_same_origin(url, request->url.data) ? request->secrets.data ?: "" : "",
		   request->extra && strcasestr(request->extra, "Content-Type:") ?
			   "" :
			   "Content-Type:\n");
	if (request->length)
		buf_printf(&lines, "Range: bytes=%" PRIu64 "-%" PRIu64 "\n",
			   request->offset + attempt->first, request->offset + request->length - 1);
	TRY(buf_check(&lines, err));
	for (char *rest = lines.data, *line; (line = strsep(&rest, "\n")) && *line;) {
		struct curl_slist *longer = lib.curl_slist_append(attempt->headers, line);

		if (!longer)
			return error_no_memory(err);
		attempt->headers = longer;
	}
	return 0;
}

static void set_options(struct attempt *attempt)
{
	const struct http_request *request = attempt->request;
	const char *method = request->method ?: "GET";
	CURL *handle = attempt->handle;

	lib.curl_easy_setopt(handle, CURLOPT_PRIVATE, attempt);
	lib.curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, attempt->cause);
	lib.curl_easy_setopt(handle, CURLOPT_HTTPHEADER, attempt->headers);
	lib.curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, take_head);
	lib.curl_easy_setopt(handle, CURLOPT_HEADERDATA, attempt);
	lib.curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, take_body);
	lib.curl_easy_setopt(handle, CURLOPT_WRITEDATA, attempt);
	lib.curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT,
			     request->is_nearby ? 1 : CONNECT_TIME_S);
	lib.curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, STALL_BYTES_PER_S);
	lib.curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, STALL_TIME_S);
	if (request->is_nearby) {
		lib.curl_easy_setopt(handle, CURLOPT_TIMEOUT, 2L);
		lib.curl_easy_setopt(handle, CURLOPT_PROXY, "");
	}
	if (!strcmp(method, "HEAD"))
		lib.curl_easy_setopt(handle, CURLOPT_NOBODY, 1L);
	if (!strcmp(method, "PUT") || !strcmp(method, "POST")) {
		lib.curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE,
				     (curl_off_t)request->body_size);
		lib.curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request->body ?: "");
	}
	lib.curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, method);
}

int attempt_start(struct attempt *attempt, CURLM *transfers)
{
	struct http_request *request = attempt->request;
	struct ckptfs_error *err = &request->error;
	const char *url;

	http_request_unprepare(request);
	TRY(request->prepare(request, err));
	if (request->url.failed || request->headers.failed || request->secrets.failed ||
	    request->ca_file.failed || request->location.failed)
		return error_no_memory(err);
	url = target_of(request);
	TRY(list_headers(attempt, url, err));
	TRY(session_new_handle(url, request->ca_file.data, request->name, &attempt->handle, err));
	set_options(attempt);
	attempt->began = attempt->heard = now_ns();
	return lib.curl_multi_add_handle(transfers, attempt->handle) ? error_no_memory(err) : 0;
}

void attempt_stop(struct attempt *attempt, CURLM *transfers)
{
	if (attempt->handle) {
		lib.curl_multi_remove_handle(transfers, attempt->handle);
		lib.curl_easy_cleanup(attempt->handle);
	}
	lib.curl_slist_free_all(attempt->headers);
	http_reply_free(&attempt->reply);
}

static void average(_Atomic uint64_t *usual, uint64_t sample)
{
	uint64_t before = *usual;

	*usual = before ? before - before / 16 + sample / 16 : sample;
}

bool attempt_is_straggler(const struct attempt *attempt, uint64_t now)
{
	const struct http_request *request = attempt->request;
	uint64_t usual = usual_wait + (request->length - attempt->first) / KIB * usual_mib / KIB;

	if (request->method || request->is_nearby || request->running > 1)
		return false;
	return now > attempt->heard + MAX(SILENCE, LATENESS_FACTOR * usual_wait) ||
	       (request->spans && usual_mib &&
		now > attempt->began + LEAST_LATENESS + LATENESS_FACTOR * usual);
}

/* `weight` is how many tries this failure counts for. */
static int try_again(struct attempt *attempt, unsigned weight, uint64_t pause)
{
	struct http_request *request = attempt->request;
	uint64_t backoff;

	if (request->spans && attempt->at >= attempt->first + REAL_PROGRESS)
		request->tries = 0;
	else
		request->tries += weight;
	if (request->tries >= (request->max_tries ?: MAX_TRIES) && request->running == 1)
		return -request->error.code;
	backoff = MIN(FIRST_PAUSE << MIN(request->tries / weight, 16) >> 1, LONGEST_PAUSE);
	/* The clock's last digits keep throttled requests from coming back together. */
	request->not_before = now_ns() + MAX(pause, backoff / 2 + now_ns() * 7919 % (backoff / 2));
	return HTTP_AGAIN;
}

static int judge_failure(struct attempt *attempt, CURLcode result)
{
	struct http_request *request = attempt->request;
	bool is_unreached = result == CURLE_COULDNT_RESOLVE_HOST ||
			    result == CURLE_COULDNT_RESOLVE_PROXY ||
			    result == CURLE_COULDNT_CONNECT || result == CURLE_SSL_CONNECT_ERROR;

	error_format(&request->error, EIO, "%s: %s", request->name,
		     *attempt->cause ? attempt->cause : lib.curl_easy_strerror(result));
	if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_URL_MALFORMAT)
		return -EIO;
	/* A stall has taken its time already. A server never reached is probably mistyped. */
	if (result == CURLE_OPERATION_TIMEDOUT ||
	    (is_unreached && !request->spans && !request->body))
		return try_again(attempt, 3, 0);
	return try_again(attempt, 1, 0);
}

static int follow(struct attempt *attempt, const char *target)
{
	struct http_request *request = attempt->request;
	const char *from = target_of(request);

	if (++request->redirects > MAX_REDIRECTS)
		return error_set(&request->error, EIO, "%s: too many redirects", request->name);
	if (strncasecmp(target, "https://", 8) != 0 &&
	    (strncasecmp(target, "http://", 7) != 0 || !strncasecmp(from, "https:", 6)))
		return error_set(&request->error, EPROTO,
				 "%s: the server redirects to a URL that is not HTTPS",
				 request->name);
	buf_free(&request->location);
	buf_puts(&request->location, target);
	return HTTP_AGAIN;
}

static int judge_refusal(struct attempt *attempt)
{
	struct http_request *request = attempt->request;
	int status = request->reply.status, rc;
	char *target = NULL;

	if (request->follows)
		lib.curl_easy_getinfo(attempt->handle, CURLINFO_REDIRECT_URL, &target);
	if (target)
		return follow(attempt, target);
	rc = (request->judge ?: http_judge)(request, &request->error);
	/* A signed URL expires, and its origin then gives another. */
	if (rc < 0 && request->length && attempt->is_redirected &&
	    (status == 400 || status == 403) &&
	    !is_same_origin(target_of(request), request->url.data)) {
		buf_free(&request->location);
		request->redirects = 0;
		return try_again(attempt, 3, 0);
	}
	return rc == HTTP_AGAIN ? try_again(attempt, 1, http_reply_pause(&request->reply)) : rc;
}

int attempt_judge(struct attempt *attempt, CURLcode result)
{
	struct http_request *request = attempt->request;
	uint64_t wanted = request->length, bytes = attempt->at - attempt->first;

	if (attempt->rc == 0 && result == CURLE_OK)
		attempt->rc = admit(attempt);
	http_reply_free(&request->reply);
	request->reply = attempt->reply;
	attempt->reply = (struct http_reply){ 0 };
	TRY(attempt->rc);
	if (request->spans && request->received == wanted)
		result = CURLE_OK;
	else if (result != CURLE_OK)
		return judge_failure(attempt, result);
	else if (!is_success(&request->reply))
		return judge_refusal(attempt);
	if (!request->spans && request->reply.total == HTTP_UNKNOWN_SIZE)
		request->reply.total = attempt->at;
	if (request->spans ? request->received < wanted :
			     attempt->at < MIN(wanted, request->reply.total - request->offset))
		return judge_failure(attempt, CURLE_PARTIAL_FILE);
	if (!request->method && !request->is_nearby && attempt->answered)
		average(&usual_wait, attempt->answered - attempt->began);
	if (bytes >= MIB)
		average(&usual_mib, (attempt->heard - attempt->answered) / (bytes / KIB) * KIB);
	return 0;
}
