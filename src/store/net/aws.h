/* Settings and credentials as AWS's own tools find them, and requests signed with those. */
#pragma once

#include "base/arena.h"
#include "store/net/http.h"

struct aws_credentials {
	char key[256], secret[256], token[8192]; /* with an empty `key`, there are none */
	int64_t expires;			 /* in seconds since 1970; 0 for never */
	char origin[80];			 /* where they were found, for messages */
};

/* The two files of profiles, as they are now. */
struct aws_profiles {
	const char *chosen;
	struct buf config, credentials;
	struct arena *values;
};

int aws_profiles_read(struct aws_profiles *profiles, struct ckptfs_error *err);
void aws_profiles_free(struct aws_profiles *profiles);
/* A profile's value, which lives as long as `profiles`, or NULL. With no `key`, any of them. */
const char *aws_value(const struct aws_profiles *profiles, const char *profile, const char *key);
/* An environment variable, or else that key of the chosen profile; NULL if neither is set. */
const char *aws_setting(const struct aws_profiles *profiles, const char *variable, const char *key);
const char *aws_region(const struct aws_profiles *profiles);
/* Appends the URL of "s3" or "sts", and returns whether it is one that the user chose. */
bool aws_add_endpoint(const struct aws_profiles *profiles, const char *service, const char *region,
		      struct buf *url);

/* 1 if the environment has keys, which come before any others; else 0. */
int aws_environment_credentials(struct aws_credentials *out, struct ckptfs_error *err);
/* Asks the other providers in turn. It leaves `out` empty if none has any. */
int aws_ask_providers(const struct aws_profiles *profiles, struct aws_credentials *out,
		      struct ckptfs_error *err);
/* Those two. Temporary ones are kept, and renewed before they expire. */
int aws_find_credentials(const struct aws_profiles *profiles, struct aws_credentials *out,
			 struct ckptfs_error *err);
/* For when a server calls them expired: those found before the last second are found anew. */
void aws_doubt_credentials(void);

/* Adds Signature Version 4 to a request that has its `url`. `now` is in seconds since 1970. */
int aws_sign(struct http_request *request, const struct aws_credentials *credentials,
	     const char *service, const char *region, int64_t now, struct ckptfs_error *err);

/* For the fuzzer too: takes them from the JSON of a process or a service, or from STS's XML. */
int aws_parse_credentials(const struct buf *text, struct aws_credentials *out,
			  struct ckptfs_error *err);
