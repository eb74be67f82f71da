#include "store/net/session.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "store/net/memo.h"
#include "store/net/settings.h"

#define MAX_CONNECTIONS 256U
#define RECEIVE_BUFFER (256 * KIB)

static struct session *idle;
static atomic_uint taken;
static pid_t owner;

/*
 * Each doubling of a process's table of descriptors stalls whoever needs it for some 20 ms. So it
 * grows once, while the first answer is awaited.
 */
static void *grow_descriptor_table(void *arg)
{
	AUTO_CLOSE int any = open("/", O_PATH | O_CLOEXEC);
	AUTO_CLOSE int high = fcntl(any, F_DUPFD_CLOEXEC, 4 * MAX_CONNECTIONS - 1);

	return arg;
}

struct session *session_take(void)
{
	struct session *session;
	pthread_t thread;

	LOCKED(memo_lock());
	/* Those inherited through fork are the parent's: even closing them would write to them. */
	if (owner != getpid()) {
		owner = getpid();
		idle = NULL;
		taken = 0;
		if (thread_start(&thread, grow_descriptor_table, NULL) == 0)
			pthread_detach(thread);
	}
	session = idle ?: calloc(1, sizeof(*session));
	if (session && !session->multi && !(session->multi = lib.curl_multi_init()))
		free(TAKE(session));
	if (session) {
		idle = session->next;
		taken++;
	}
	return session;
}

void session_return(struct session *session)
{
	LOCKED(memo_lock());
	session->next = idle;
	idle = session;
	taken--;
}

unsigned session_share(struct session *session)
{
	struct rlimit files = { .rlim_cur = RLIM_INFINITY };
	unsigned share;

	getrlimit(RLIMIT_NOFILE, &files);
	share = MAX((unsigned)MIN(files.rlim_cur / 4, MAX_CONNECTIONS) / MAX(taken, 1), 1);
	lib.curl_multi_setopt(session->multi, CURLMOPT_MAXCONNECTS, (long)share);
	return share;
}

/* OpenSSL takes tens of milliseconds to read a bundle, which libcurl would spend per connection. */
static X509_STORE *trusted(const char *ca_file)
{
	const char *name = ca_file ?: setting("SSL_CERT_DIR") ?: "";
	X509_STORE *store = NULL;

	if (memo_get(MEMO_LASTING, "trusted", name, 0, &store, sizeof(void *)))
		return store;
	store = lib.X509_STORE_new();
	if (store && !(ca_file ? lib.X509_STORE_load_locations(store, ca_file, NULL) :
				 lib.X509_STORE_set_default_paths(store)))
		lib.X509_STORE_free(TAKE(store));
	if (store) {
		lib.X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN);
		memo_put(MEMO_LASTING, "trusted", name, &store, sizeof(void *));
	}
	return store;
}

static CURLcode use_store(CURL *handle, void *context, void *store)
{
	(void)handle;
	lib.X509_STORE_up_ref(store);
	lib.SSL_CTX_set_cert_store(context, store);
	return CURLE_OK;
}

static int close_on_exec(void *arg, curl_socket_t fd, curlsocktype purpose)
{
	(void)arg, (void)purpose;
	fcntl(fd, F_SETFD, FD_CLOEXEC);
	return CURL_SOCKOPT_OK;
}

int session_new_handle(const char *url, const char *ca_file, const char *name, CURL **out,
		       struct ckptfs_error *err)
{
	bool is_tls = !strncasecmp(url, "https://", 8);
	X509_STORE *store = NULL;
	CURL *handle;

	if (!is_tls && strncasecmp(url, "http://", 7) != 0)
		return error_set(err, EINVAL,
				 "%s: its server's URL must begin with https:// or http://", name);
	ca_file = ca_file				?:
			  setting("SSL_CERT_FILE")	?:
			  setting("REQUESTS_CA_BUNDLE") ?:
							  setting("CURL_CA_BUNDLE");
	if (is_tls && !(store = trusted(ca_file)))
		return error_set(err, EINVAL, "%s: cannot read the certificates to trust in %s",
				 name, ca_file ?: "the system's folder");
	*out = handle = lib.curl_easy_init();
	if (!handle || lib.curl_easy_setopt(handle, CURLOPT_URL, url))
		return error_no_memory(err);
	/* HTTP/2 would put all requests on one connection, which is what limits their speed. */
	lib.curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
	lib.curl_easy_setopt(handle, CURLOPT_USERAGENT, "ckptfs/" PACKAGE_VERSION);
	lib.curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
	lib.curl_easy_setopt(handle, CURLOPT_PATH_AS_IS, 1L);
	lib.curl_easy_setopt(handle, CURLOPT_TCP_KEEPALIVE, 1L);
	lib.curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER);
	lib.curl_easy_setopt(handle, CURLOPT_UPLOAD_BUFFERSIZE, (long)RECEIVE_BUFFER);
	lib.curl_easy_setopt(handle, CURLOPT_SOCKOPTFUNCTION, close_on_exec);
	if (is_tls) {
		lib.curl_easy_setopt(handle, CURLOPT_CAINFO, NULL);
		lib.curl_easy_setopt(handle, CURLOPT_CAPATH, NULL);
		lib.curl_easy_setopt(handle, CURLOPT_SSL_CTX_FUNCTION, use_store);
		lib.curl_easy_setopt(handle, CURLOPT_SSL_CTX_DATA, store);
	}
	return 0;
}
