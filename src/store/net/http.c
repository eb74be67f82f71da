#include "store/net/http.h"

#include "base/progress.h"
#include "store/net/attempt.h"
#include "store/net/session.h"

#define POLL_MS 50
#define MAX_SECOND_ATTEMPTS 8 /* in the process: on a slow link, all requests look late */

struct batch {
	struct session *session;
	LIST_HEAD(, attempt) attempts;
	unsigned running;
};

static atomic_uint second_attempts;

static void drop(struct batch *batch, struct attempt *attempt)
{
	attempt_stop(attempt, batch->session->multi);
	LIST_REMOVE(attempt, link);
	attempt->request->running--;
	batch->running--;
	second_attempts -= attempt->is_second;
	free(attempt);
}

/* Of one request, or of all if it is NULL. */
static void drop_attempts(struct batch *batch, const struct http_request *request)
{
	for (struct attempt *attempt = LIST_FIRST(&batch->attempts), *next; attempt;
	     attempt = next) {
		next = LIST_NEXT(attempt, link);
		if (!request || attempt->request == request)
			drop(batch, attempt);
	}
}

/* Returns the failure that ends the whole batch, if it is one. */
static int end_request(struct batch *batch, struct http_request *request, int rc,
		       struct ckptfs_error *err)
{
	drop_attempts(batch, request);
	request->ended = true;
	request->rc = rc;
	if (rc == 0 || (request->optional && rc != -ECANCELED))
		return 0;
	if (err)
		*err = request->error;
	return rc;
}

/* A range that was cut off, or is late, is asked for from where it has got to. */
static int begin_attempt(struct batch *batch, struct http_request *request)
{
	struct attempt *attempt = calloc(1, sizeof(*attempt));

	if (!attempt)
		return error_no_memory(&request->error);
	*attempt = (struct attempt){ .request = request,
				     .first = request->received,
				     .at = request->received,
				     .is_second = request->running++,
				     .is_redirected = request->location.len };
	LIST_INSERT_HEAD(&batch->attempts, attempt, link);
	batch->running++;
	second_attempts += attempt->is_second;
	return attempt_start(attempt, batch->session->multi);
}

/* Deals with the attempts that have ended, and returns how many those were. */
static int collect(struct batch *batch, struct ckptfs_error *err)
{
	int count = 0, left;

	for (CURLMsg *done; (done = lib.curl_multi_info_read(batch->session->multi, &left));
	     count++) {
		struct attempt *attempt;
		int rc;

		lib.curl_easy_getinfo(done->easy_handle, CURLINFO_PRIVATE, &attempt);
		rc = attempt_judge(attempt, done->data.result);
		if (rc == HTTP_AGAIN)
			drop(batch, attempt);
		else
			TRY(end_request(batch, attempt->request, rc, err));
	}
	return count;
}

static int launch(struct batch *batch, struct http_request *request, struct ckptfs_error *err)
{
	int rc;

	if (request->ended || request->not_before > now_ns())
		return 0;
	rc = begin_attempt(batch, request);
	return rc < 0 ? end_request(batch, request, rc, err) : 0;
}

static int launch_all(struct batch *batch, struct http_request *requests, size_t count,
		      struct ckptfs_error *err)
{
	unsigned share = session_share(batch->session);
	struct attempt *attempt;

	LIST_FOREACH(attempt, &batch->attempts, link) {
		const struct http_request *request = attempt->request;

		if (second_attempts < MAX_SECOND_ATTEMPTS &&
		    request->received < MAX(request->length, 1) &&
		    attempt_is_straggler(attempt, now_ns()))
			break;
	}
	if (attempt)
		TRY(launch(batch, attempt->request, err));
	for (size_t i = 0; i < count && batch->running < share; i++)
		if (!requests[i].running)
			TRY(launch(batch, &requests[i], err));
	return 0;
}

static int run_batch(struct batch *batch, struct http_request *requests, size_t count,
		     struct ckptfs_error *err)
{
	while (count) {
		int running, ended;

		TRY(progress_check(progress_watched(), err));
		TRY(launch_all(batch, requests, count, err));
		if (lib.curl_multi_perform(batch->session->multi, &running))
			return error_no_memory(err);
		TRY(ended = collect(batch, err));
		for (; count && requests->ended; count--)
			requests++;
		if (count && !ended)
			lib.curl_multi_poll(batch->session->multi, NULL, 0, POLL_MS, NULL);
	}
	return 0;
}

int http_run(struct http_request *requests, size_t count, struct ckptfs_error *err)
{
	struct batch batch = { 0 };
	int rc;

	if (!count)
		return 0;
	TRY(libraries_load(requests->name, err));
	batch.session = session_take();
	if (!batch.session)
		return error_no_memory(err);
	rc = run_batch(&batch, requests, count, err);
	drop_attempts(&batch, NULL);
	session_return(batch.session);
	return rc;
}
