/* One try at a request, through libcurl, and the verdict on it. */
#pragma once

#include <sys/queue.h>

#include "store/net/libraries.h"
#include "store/net/request.h"

struct attempt {
	struct http_request *request;
	CURL *handle;
	struct curl_slist *headers;
	struct http_reply reply;
	uint64_t first, at; /* in the range: where it began, and where it is */
	uint64_t began, answered, heard;
	bool is_second, is_admitted, is_redirected;
	int rc; /* why it was cut off, with the message in the request */
	char cause[CURL_ERROR_SIZE];
	LIST_ENTRY(attempt) link;
};

/* Prepares its request, and adds it to the transfers. It must be stopped even if this fails. */
int attempt_start(struct attempt *attempt, CURLM *transfers);
void attempt_stop(struct attempt *attempt, CURLM *transfers);

/* Whether it is so late that asking a second time is worth it. */
bool attempt_is_straggler(const struct attempt *attempt, uint64_t now);
/* Once it has ended: 0, HTTP_AGAIN or a failure, with the message in the request. */
int attempt_judge(struct attempt *attempt, CURLcode result);
