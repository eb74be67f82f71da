/* What is known of remote files without a listing: from memory, or from their first bytes. */
#pragma once

#include "store/net/service.h"

/* The time (now_ns) since which the service's answers hold. */
uint64_t known_since(const struct service *service);
/* Whether it is known, if only as absent from a whole listing of its folder. */
bool known_object(const struct service *service, const char *path, struct object *object);

/* Makes them known. Fails if one does; with `may_lack`, not for those absent or forbidden. */
int probe_files(const struct service *service, char *const *paths, size_t count, bool may_lack,
		struct ckptfs_error *err);
void remote_expect_files(const struct backend *backend, const char *folder,
			 const struct string_list *names, next_range_fn *next);
