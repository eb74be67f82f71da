/*
 * A site is a path of the source that may hold a checkpoint, through all its generations. Only the
 * sites in recent use keep their catalogs. Thread-safe.
 */
#pragma once

#include "fs/snapshot.h"

struct sites;
struct site;

/* The arguments must outlive it. NULL when out of memory. */
struct sites *sites_new(const struct ckptfs_options *options, const struct path_rules *rules,
			struct pool *pool);
void sites_free(struct sites *sites);
/* Once a second: closes idle catalogs, and evicts the blocks of generations that are gone. */
void sites_tend(struct sites *sites);
size_t sites_open_catalogs(struct sites *sites);

/* NULL when out of memory. */
struct site *site_get(struct sites *sites, const char *path);
void site_put(struct site *site);
DEFINE_CLEANUP(struct site, site_put)
const char *site_path(const struct site *site);

/* What is there now. `*out` is NULL if that is no checkpoint. */
int site_current(struct site *site, struct snapshot **out, struct ckptfs_error *err);
/* The snapshot with that stamp, without a look at its files if it is open; else -ESTALE. */
int site_recall(struct site *site, uint64_t stamp, struct snapshot **out, struct ckptfs_error *err);

/* These two open no catalog. A member is a file of the site's own checkpoint. */
bool site_is_checkpoint(struct site *site);
bool site_has_member(struct site *site, const char *name);
