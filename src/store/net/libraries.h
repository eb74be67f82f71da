/*
 * libcurl, the OpenSSL that it uses, and Expat. They are loaded on first use: linking them would
 * cost every local command milliseconds, and the machine's own copies know its certificates.
 */
#pragma once

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>
#include <expat.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include "base/error.h"

/* Some releases also have macros of these names. */
#undef curl_easy_getinfo
#undef curl_easy_setopt
#undef curl_multi_setopt

/* clang-format off */
#define CURL_CALLS(X) \
	X(curl_global_init) X(curl_getdate) X(curl_slist_append) X(curl_slist_free_all) \
	X(curl_easy_init) X(curl_easy_setopt) X(curl_easy_getinfo) X(curl_easy_strerror) \
	X(curl_easy_cleanup) X(curl_multi_init) X(curl_multi_setopt) X(curl_multi_add_handle) \
	X(curl_multi_remove_handle) X(curl_multi_perform) X(curl_multi_poll) \
	X(curl_multi_info_read) \
	X(HMAC) X(EVP_Digest) X(EVP_sha256) X(EVP_EncodeBlock) X(SSL_CTX_set_cert_store) \
	X(X509_STORE_new) X(X509_STORE_free) X(X509_STORE_up_ref) X(X509_STORE_set_flags) \
	X(X509_STORE_load_locations) X(X509_STORE_set_default_paths)
#define EXPAT_CALLS(X) \
	X(XML_ParserCreate) X(XML_ParserFree) X(XML_Parse) X(XML_SetUserData) \
	X(XML_SetElementHandler) X(XML_SetCharacterDataHandler)
/* clang-format on */

#define DECLARE_CALL(name) __typeof__(name) *(name);
extern struct libraries {
	CURL_CALLS(DECLARE_CALL)
	EXPAT_CALLS(DECLARE_CALL)
} lib;

/* Call it before using `lib`. `path` is for the message. */
int libraries_load(const char *path, struct ckptfs_error *err);
