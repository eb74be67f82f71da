/* Credentials that take a search to find are kept, and renewed before they expire. */
#include <stdatomic.h>
#include <stdio.h>
#include <xxhash.h>

#include "store/net/aws.h"
#include "store/net/memo.h"

#define RENEW_EARLY_S 300
#define RETRY_S 10 /* between failed renewals, while the old ones still hold */

struct kept {
	struct aws_credentials credentials;
	int64_t renew_at;
	struct ckptfs_error failure; /* the threads that waited for a search share its end */
};

static pthread_mutex_t searching = PTHREAD_MUTEX_INITIALIZER;
static _Atomic uint64_t trusted_since;

static void forget_searcher(void)
{
	searching = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, forget_searcher);
}

void aws_doubt_credentials(void)
{
	trusted_since = now_ns() - NS_PER_S;
}

/* Changes with anything that could lead the search elsewhere. */
static uint64_t hash_settings(const struct aws_profiles *profiles)
{
	uint64_t hash =
		XXH3_64bits(profiles->config.data, profiles->config.len) +
		XXH3_64bits_withSeed(profiles->credentials.data, profiles->credentials.len, 1);

	for (char **entry = environ; *entry; entry++)
		if (!strncmp(*entry, "AWS_", 4))
			hash += XXH3_64bits(*entry, strlen(*entry));
	return hash;
}

static void renew(const struct aws_profiles *profiles, struct kept *kept)
{
	struct aws_credentials found = { 0 };
	int64_t now = time(NULL), life;
	int rc = aws_ask_providers(profiles, &found, &kept->failure);

	if ((rc < 0 || !*found.key) && kept->credentials.expires > now) {
		kept->failure.code = 0;
		kept->renew_at = MIN(now + RETRY_S, kept->credentials.expires);
	} else if (error_prefix(&kept->failure, rc, "no AWS credentials from %s", found.origin) <
		   0) {
		kept->failure.code = rc == -ECANCELED || rc == -EIO ? -rc : EACCES;
		kept->renew_at = rc == -ECANCELED ? 0 : now + 1;
	} else {
		life = found.expires ? found.expires - now : (int64_t)RENEW_EARLY_S * 12;
		*kept = (struct kept){ .credentials = found,
				       .renew_at =
					       now + MAX(MAX(life - RENEW_EARLY_S, life / 2), 1) };
	}
}

int aws_find_credentials(const struct aws_profiles *profiles, struct aws_credentials *out,
			 struct ckptfs_error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct kept kept = { 0 };
	int given = aws_environment_credentials(out, err);
	char name[24];

	if (given)
		return MIN(given, 0);
	snprintf(name, sizeof(name), "%" PRIx64, hash_settings(profiles));
	pthread_once(&once, watch_forks);
	LOCKED(&searching);
	if (!memo_get(MEMO_LASTING, "credentials", name, trusted_since, &kept, sizeof(kept)) ||
	    time(NULL) >= kept.renew_at) {
		renew(profiles, &kept);
		memo_put(MEMO_LASTING, "credentials", name, &kept, sizeof(kept));
	}
	*out = kept.credentials;
	return kept.failure.code ? error_set(err, kept.failure.code, "%s", kept.failure.message) :
				   0;
}
