#include "fs/site.h"

#include <malloc.h>
#include <sys/queue.h>

#include "fs/history.h"
#include "fs/tree.h"

/* Open handles keep their catalogs whatever these say, and so does the site used last. */
#define MAX_OPEN 16
#define MAX_OPEN_BYTES (512 * MIB)
#define MAX_IDLE (300 * NS_PER_S)
#define VISITS_PER_TEND 64

struct site {
	struct sites *sites;

	/* Under `lock`, which is held while the source is read. */
	pthread_mutex_t lock;
	struct file_id surveyed, opened; /* the path's identity at those two times */
	uint64_t surveyed_at;
	struct survey survey;
	struct table members;
	bool is_checkpoint, is_folder;
	uint64_t asset_folders; /* their stamp when the assets were last known to be complete */
	struct history history;

	/* Under the lock of `sites`, which is never held for long. */
	unsigned refs;
	bool remembered; /* has a history, and so outlives its references */
	struct snapshot *snapshot;
	uint64_t weight, used_at;
	TAILQ_ENTRY(site) link, open_link;

	char path[];
};

struct sites {
	const struct ckptfs_options *options;
	const struct path_rules *rules;
	struct pool *pool;
	pthread_mutex_t lock;
	struct table by_path;
	TAILQ_HEAD(, site) all;	 /* the next to be visited first */
	TAILQ_HEAD(, site) open; /* the longest idle first */
	size_t open_count;
	uint64_t open_bytes;
	atomic_bool trimmed; /* a catalog was closed since the last sites_tend() */
};

struct sites *sites_new(const struct ckptfs_options *options, const struct path_rules *rules,
			struct pool *pool)
{
	struct sites *sites = malloc(sizeof(*sites));

	if (!sites)
		return NULL;
	*sites = (struct sites){ .options = options, .rules = rules, .pool = pool };
	pthread_mutex_init(&sites->lock, NULL);
	TAILQ_INIT(&sites->all);
	TAILQ_INIT(&sites->open);
	return sites;
}

/* With the lock of `sites`: takes over a reference, and hands back the one that it replaces. */
static struct snapshot *swap_snapshot(struct site *site, struct snapshot *snapshot)
{
	struct sites *sites = site->sites;
	struct snapshot *old = site->snapshot;

	if (old) {
		TAILQ_REMOVE(&sites->open, site, open_link);
		sites->open_count--;
		sites->open_bytes -= site->weight;
	}
	site->snapshot = snapshot;
	if (snapshot) {
		site->weight = snapshot == old ? site->weight : snapshot_weight(snapshot);
		site->used_at = now_ns();
		TAILQ_INSERT_TAIL(&sites->open, site, open_link);
		sites->open_count++;
		sites->open_bytes += site->weight;
	}
	return old;
}

static void set_snapshot(struct site *site, struct snapshot *snapshot)
{
	CLEANUP(snapshot_unrefp) struct snapshot *old = NULL; /* freed after the unlock */
	LOCKED(&site->sites->lock);

	old = swap_snapshot(site, snapshot_ref(snapshot));
	site->remembered = site->history.known;
}

static struct snapshot *use_snapshot(struct site *site)
{
	LOCKED(&site->sites->lock);

	return snapshot_ref(swap_snapshot(site, site->snapshot));
}

static struct snapshot *take_surplus(struct sites *sites)
{
	LOCKED(&sites->lock);
	struct site *oldest = TAILQ_FIRST(&sites->open);

	if (oldest && (sites->open_count > MAX_OPEN || now_ns() > oldest->used_at + MAX_IDLE ||
		       (sites->open_count > 1 && sites->open_bytes > MAX_OPEN_BYTES)))
		return swap_snapshot(oldest, NULL);
	return NULL;
}

static void trim(struct sites *sites)
{
	for (struct snapshot *surplus; (surplus = take_surplus(sites)); sites->trimmed = true)
		snapshot_unref(surplus);
}

static void forget_survey(struct site *site)
{
	site->surveyed_at = 0;
	table_free(&site->members);
	survey_free(&site->survey);
}

static void site_free(struct site *site)
{
	table_remove(&site->sites->by_path, site->path, strlen(site->path));
	TAILQ_REMOVE(&site->sites->all, site, link);
	snapshot_unref(swap_snapshot(site, NULL));
	forget_survey(site);
	history_free(&site->history);
	pthread_mutex_destroy(&site->lock);
	free(site);
}

void sites_free(struct sites *sites)
{
	if (!sites)
		return;
	for (struct site *site = TAILQ_FIRST(&sites->all), *next; site; site = next) {
		next = TAILQ_NEXT(site, link);
		site_free(site);
	}
	table_free(&sites->by_path);
	free(sites);
}

size_t sites_open_catalogs(struct sites *sites)
{
	LOCKED(&sites->lock);

	return sites->open_count;
}

struct site *site_get(struct sites *sites, const char *path)
{
	LOCKED(&sites->lock);
	size_t len = strlen(path);
	struct site *site = table_get(&sites->by_path, path, len);

	if (!site) {
		site = calloc(1, sizeof(*site) + len + 1);
		if (!site || table_put(&sites->by_path, memcpy(site->path, path, len), len, site)) {
			free(site);
			return NULL;
		}
		site->sites = sites;
		pthread_mutex_init(&site->lock, NULL);
		TAILQ_INSERT_TAIL(&sites->all, site, link);
	}
	site->refs++;
	return site;
}

void site_put(struct site *site)
{
	LOCKED(&site->sites->lock);

	if (!--site->refs && !site->remembered)
		site_free(site);
}

const char *site_path(const struct site *site)
{
	return site->path;
}

/* A folder's survey also depends on what its files hold, so it is trusted for a second only. */
static int update_survey(struct site *site, struct ckptfs_error *err)
{
	struct string_list *members = &site->survey.members;
	struct stat status;
	struct file_id id;
	int rc;

	TRY(path_stat(site->path, &status, err));
	id = file_id_of(&status);
	site->is_folder = S_ISDIR(status.st_mode);
	if (!memcmp(&id, &site->surveyed, sizeof(id)) && now_ns() < site->surveyed_at + NS_PER_S)
		return 0;
	forget_survey(site);
	rc = tree_survey(site->sites->rules, site->path, &site->survey, NULL);
	site->is_checkpoint = rc < 0 || site->survey.format;
	for (size_t i = 0; i < members->count; i++)
		if (table_put(&site->members, members->items[i], strlen(members->items[i]), site) ==
		    -ENOMEM)
			return error_no_memory(err);
	site->surveyed = id;
	site->surveyed_at = rc < 0 ? 0 : now_ns();
	return 0;
}

bool site_is_checkpoint(struct site *site)
{
	LOCKED(&site->lock);

	return update_survey(site, NULL) == 0 && site->is_checkpoint;
}

bool site_has_member(struct site *site, const char *name)
{
	LOCKED(&site->lock);

	return update_survey(site, NULL) == 0 && table_get(&site->members, name, strlen(name));
}

static void end_generation(struct site *site)
{
	if (site->history.generation)
		pool_evict(site->sites->pool, site->history.generation);
	site->history.generation = 0;
	set_snapshot(site, NULL);
}

/* A failure is never kept: the next look tries again. */
static int reopen(struct site *site, struct snapshot **out, struct ckptfs_error *err)
{
	CLEANUP(snapshot_unrefp) struct snapshot *fresh = NULL;
	struct sites *sites = site->sites;
	struct ckptfs_error why;

	TRY(snapshot_open(site->path, sites->options, sites->rules, &fresh, err));
	if (fresh->catalog && history_check(&site->history, fresh->catalog, &why) < 0)
		snapshot_refuse(fresh, &why);
	if (fresh->catalog) {
		if (fresh->catalog->generation != site->history.generation)
			end_generation(site);
		TRY(history_record(&site->history, fresh->catalog, err));
		site->opened = site->surveyed;
	} else if (fresh->error.code == EINPROGRESS || fresh->error.code == EBADMSG) {
		end_generation(site);
	}
	set_snapshot(site, fresh->catalog ? fresh : NULL);
	trim(sites);
	*out = fresh->error.code == ENODATA ? NULL : TAKE(fresh);
	return 0;
}

/*
 * A file that is new in its folder, or nearby, may be a part of the checkpoint. So may one that was
 * out of reach, for a cause that lies elsewhere.
 */
static bool is_current(struct site *site, struct snapshot *snapshot)
{
	const struct path_rules *rules = site->sites->rules;
	const char *assets = site->sites->options->assets;
	uint64_t before = site->asset_folders;

	site->asset_folders = snapshot ? tree_asset_folders(snapshot->catalog) : 0;
	return snapshot && !memcmp(&site->opened, &site->surveyed, sizeof(site->opened)) &&
	       ((before == site->asset_folders && !snapshot->catalog->asset_notes.count) ||
		snapshot_has_assets(snapshot, rules, assets, site->is_folder)) &&
	       snapshot_check(snapshot, rules, NULL) == 0;
}

int site_current(struct site *site, struct snapshot **out, struct ckptfs_error *err)
{
	LOCKED(&site->lock);
	CLEANUP(snapshot_unrefp) struct snapshot *known = use_snapshot(site);

	*out = NULL;
	TRY(update_survey(site, err));
	if (!site->is_checkpoint)
		return 0;
	if (!is_current(site, known))
		return reopen(site, out, err);
	*out = TAKE(known);
	return 0;
}

int site_recall(struct site *site, uint64_t stamp, struct snapshot **out, struct ckptfs_error *err)
{
	CLEANUP(snapshot_unrefp) struct snapshot *snapshot = use_snapshot(site);

	if (!snapshot)
		TRY(site_current(site, &snapshot, err));
	if (!snapshot || snapshot->stamp != stamp)
		return error_set(err, ESTALE, "%s: has changed", site->path);
	*out = TAKE(snapshot);
	return 0;
}

static struct site *next_to_visit(struct sites *sites, size_t visits)
{
	LOCKED(&sites->lock);
	struct site *site = TAILQ_FIRST(&sites->all);

	if (visits >= MIN(sites->by_path.count, VISITS_PER_TEND))
		return NULL;
	TAILQ_REMOVE(&sites->all, site, link);
	TAILQ_INSERT_TAIL(&sites->all, site, link);
	site->refs++;
	return site;
}

static void visit(struct site *site)
{
	if (now_ns() > site->surveyed_at + NS_PER_S)
		forget_survey(site);
	/* A server charges for each look, so its changes are found only by the next reader. */
	if (!site->history.known || path_is_url(site->path) || !history_has_ended(&site->history))
		return;
	if (path_stat(site->path, &(struct stat){ 0 }, NULL) == -ENOENT)
		site->history.known = false;
	end_generation(site);
}

void sites_tend(struct sites *sites)
{
	struct site *site;

	for (size_t visits = 0; (site = next_to_visit(sites, visits)); visits++) {
		if (!pthread_mutex_trylock(&site->lock)) {
			visit(site);
			pthread_mutex_unlock(&site->lock);
		}
		site_put(site);
	}
	trim(sites);
	/* Else each thread's heap keeps the room of the catalogs that it once opened. */
	if (atomic_exchange(&sites->trimmed, false))
		malloc_trim(0);
}
