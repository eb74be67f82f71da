/*
 * Entries of a place are cached for a second, and all below them for good. A fresh open still gets
 * the newest generation: open answers ESTALE for an older node, and the kernel then walks the path
 * again without its cache.
 */
#include "fs/lookup.h"

#include <stdio.h>
#include <xxhash.h>

#include "base/workers.h"
#include "fs/tree.h"

#define BRIEFLY 1.0
#define FOR_GOOD 1e9
/* Follows the name of a nested checkpoint or folder that a view's name would hide. */
#define CLASH_MARK '~'
#define SCOUTS 32 /* the children on a server that a listing looks at side by side */

struct stat lookup_stat(uint64_t inode, const struct facts *facts)
{
	struct timespec mtime = { facts->mtime_ns / (int64_t)NS_PER_S,
				  MAX(facts->mtime_ns % (int64_t)NS_PER_S, 0) };
	mode_t mode = audience_mode(&facts->audience);

	return (struct stat){
		.st_ino = inode,
		.st_mode = kind_is_folder(facts->entry.kind) ? S_IFDIR | mode :
							       S_IFREG | (mode & 0444),
		.st_nlink = 1, /* tells find(1) that subfolders are not counted */
		.st_uid = facts->audience.uid,
		.st_gid = facts->audience.gid,
		.st_size = (off_t)facts->size,
		.st_blocks = (blkcnt_t)div_up(facts->size, 512),
		.st_blksize = MIB, /* cat and cp size their reads by it */
		.st_atim = mtime,
		.st_mtim = mtime,
		.st_ctim = mtime,
	};
}

double lookup_attr_timeout(const struct fs *fs, const struct node *node)
{
	if (node->facts.entry.kind != KIND_PLACE)
		return FOR_GOOD;
	/* Closing a folder must lock others out at once. */
	return fs->rules.shared ? 0 : BRIEFLY;
}

static struct facts with_known_size(const struct node *node, struct facts facts)
{
	const struct view *stats = node->stats;

	if (stats)
		facts.size = view_size(stats);
	return facts;
}

static int make_reply(struct fs *fs, struct node *parent, const char *name,
		      const struct facts *facts, const char *path, struct fuse_entry_param *out,
		      struct ckptfs_error *err)
{
	struct node *node = node_get(&fs->nodes, fs->sites, parent, name, facts, path);
	struct facts shown;

	if (!node)
		return error_no_memory(err);
	shown = with_known_size(node, *facts);
	*out = (struct fuse_entry_param){
		.ino = (fuse_ino_t)node,
		.generation = node->inode,
		.attr = lookup_stat(node->inode, &shown),
		.attr_timeout = lookup_attr_timeout(fs, node),
		.entry_timeout = parent->facts.entry.kind == KIND_PLACE ? BRIEFLY : FOR_GOOD,
	};
	return 0;
}

static struct facts place_facts(const struct resolved *found)
{
	struct file_id id = file_id_of(&found->status);
	uint64_t stamp = XXH3_64bits(found->path, strlen(found->path));

	/* A checkpoint that is one file stays the same place when a new file takes its name. */
	return (struct facts){ .stamp = S_ISDIR(found->status.st_mode) ? stamp + id.inode : 0,
			       .mtime_ns = id.mtime_ns,
			       .audience = found->audience };
}

/* Whether a name is a view's, followed by any number of marks. */
static bool clashes(const char *name)
{
	size_t len = strlen(name);

	while (len && name[len - 1] == CLASH_MARK)
		len--;
	return directory_reserves(name, len);
}

// NOLINTNEXTLINE(misc-no-recursion): no deeper than a path is long
bool lookup_path(const struct node *node, char *path)
{
	size_t len;

	if (!node->parent)
		return snprintf(path, PATH_MAX, ".") > 0;
	if (!lookup_path(node->parent, path))
		return false;
	len = strlen(path);
	return len + (size_t)snprintf(path + len, PATH_MAX - len, "/%s", node->name) < PATH_MAX;
}

/* A symlink back to a folder on the way here would make the tree endless. */
static bool closes_loop(const struct node *parent, const char *path)
{
	for (; parent; parent = parent->parent)
		if (!strcmp(site_path(parent->site), path))
			return true;
	return false;
}

/* `name` is the one in the source. `found->path` becomes that of the child's site. */
static int find_child(struct fs *fs, const struct node *parent, const char *name,
		      struct resolved *found, struct ckptfs_error *err)
{
	const char *folder = site_path(parent->site);
	char path[PATH_MAX];
	int rc;

	if (path_under(path, folder, name, NULL) < 0)
		return -ENOENT;
	rc = path_resolve(&fs->rules, path, folder, found, err);
	if (rc == -ENOMEM || rc == -EMFILE || rc == -ENFILE || rc == -EIO)
		return rc;
	if (rc < 0 || closes_loop(parent, found->path) || site_has_member(parent->site, name) ||
	    !tree_shows(&fs->rules, path, found))
		return -ENOENT;
	/* A file's assets lie beside its name, not beside the blob that it may link to. */
	if (!S_ISDIR(found->status.st_mode))
		memcpy(found->path, path, strlen(path) + 1);
	return 0;
}

static int lookup_child(struct fs *fs, struct node *parent, const char *shown,
			struct fuse_entry_param *out, struct ckptfs_error *err)
{
	char name[PATH_MAX];
	struct resolved found;
	struct facts facts;

	snprintf(name, sizeof(name), "%s", shown);
	if (clashes(name) && site_is_checkpoint(parent->site)) {
		if (directory_reserves(name, strlen(name)))
			return -ENOENT;
		name[strlen(name) - 1] = '\0';
	}
	TRY(find_child(fs, parent, name, &found, err));
	facts = place_facts(&found);
	return make_reply(fs, parent, name, &facts, found.path, out, err);
}

int lookup_facts(struct fs *fs, const struct node *node, struct facts *out,
		 struct ckptfs_error *err)
{
	const char *folder = node->parent ? site_path(node->parent->site) : NULL;
	char path[PATH_MAX];
	struct resolved found;

	*out = with_known_size(node, node->facts);
	if (node->facts.entry.kind != KIND_PLACE)
		return 0;
	if (!folder) {
		/* The root outlives its source, and is then empty. */
		if (path_resolve(&fs->rules, site_path(node->site), NULL, &found, err) == 0)
			*out = place_facts(&found);
		return 0;
	}
	TRY(path_under(path, folder, node->name, err));
	if (path_resolve(&fs->rules, path, folder, &found, err) == 0) {
		*out = place_facts(&found);
		if (out->stamp == node->stamp)
			return 0;
	}
	return error_set(err, ESTALE, "%s: is gone", path);
}

static struct facts entry_facts(const struct snapshot *snapshot, struct entry entry)
{
	return (struct facts){ entry, snapshot->stamp, 0, snapshot->mtime_ns, snapshot->audience };
}

/* Statistics are worked out when the file is opened, and it has no size until then. */
static int measure(struct fs *fs, struct snapshot *snapshot, const char *name, struct facts *facts,
		   struct ckptfs_error *err)
{
	CLEANUP(content_free) struct content content = { 0 };
	enum kind kind = facts->entry.kind;
	int rc;

	if (kind_is_folder(kind) || kind == KIND_STAT)
		return 0;
	rc = directory_content(snapshot, fs->engine, facts->entry, name, &content, err);
	/* A box that splits a byte, or a dtype that has no place in NumPy. */
	if ((kind == KIND_BOX || kind == KIND_NPY) && (rc == -EINVAL || rc == -ENOTSUP))
		return -ENOENT;
	TRY(rc);
	facts->size = view_size(content.view);
	return 0;
}

static int lookup_entry(struct fs *fs, struct node *parent, struct snapshot *snapshot,
			const char *name, struct fuse_entry_param *out, struct ckptfs_error *err)
{
	struct entry entry;
	struct facts facts;

	TRY(directory_find(snapshot, parent->facts.entry, name, &entry, err));
	facts = entry_facts(snapshot, entry);
	TRY(measure(fs, snapshot, name, &facts, err));
	return make_reply(fs, parent, name, &facts, NULL, out, err);
}

int lookup_current(struct fs *fs, const struct node *node, struct snapshot **out,
		   struct ckptfs_error *err)
{
	CLEANUP(snapshot_unrefp) struct snapshot *snapshot = NULL;
	const struct node *place = node;
	struct facts facts;

	while (place->facts.entry.kind != KIND_PLACE)
		place = place->parent;
	/* A symlink such as `latest` may have moved on, anywhere on the way. */
	for (; place->parent; place = place->parent)
		TRY(lookup_facts(fs, place, &facts, err));
	TRY(site_current(node->site, &snapshot, err));
	if (node->facts.entry.kind != KIND_PLACE && (!snapshot || snapshot->stamp != node->stamp))
		return error_set(err, ESTALE, "%s: has changed", site_path(node->site));
	*out = TAKE(snapshot);
	return 0;
}

static int lookup_in_place(struct fs *fs, struct node *parent, const char *name,
			   struct fuse_entry_param *out, struct ckptfs_error *err)
{
	CLEANUP(snapshot_unrefp) struct snapshot *snapshot = NULL;

	if (directory_reserves(name, strlen(name)))
		TRY(lookup_current(fs, parent, &snapshot, err));
	if (snapshot)
		return lookup_entry(fs, parent, snapshot, name, out, err);
	return lookup_child(fs, parent, name, out, err);
}

int lookup_name(struct fs *fs, struct node *parent, const char *name, struct fuse_entry_param *out,
		struct ckptfs_error *err)
{
	CLEANUP(snapshot_unrefp) struct snapshot *snapshot = NULL;
	CLEANUP(snapshot_unrefp) struct snapshot *current = NULL;
	int rc;

	if (parent->facts.entry.kind == KIND_PLACE) {
		rc = lookup_in_place(fs, parent, name, out, err);
	} else {
		TRY(site_recall(parent->site, parent->stamp, &snapshot, err));
		rc = lookup_entry(fs, parent, snapshot, name, out, err);
	}
	/* A newer generation may have the name. */
	if (rc == -ENOENT && snapshot)
		TRY(lookup_current(fs, parent, &current, err));
	return rc;
}

int lookup_children(struct handle *handle, struct ckptfs_error *err)
{
	int rc;

	listing_free(&handle->children);
	rc = listing_read(&handle->children, site_path(handle->node->site), err);
	return rc == -ENOENT || rc == -ENOTDIR ? 0 : rc;
}

static int list_child(struct fs *fs, struct handle *handle, const char *child,
		      struct entry_name *name, struct fuse_entry_param *out,
		      struct ckptfs_error *err)
{
	struct resolved found;
	struct facts facts;

	/* Such as .git and .cache, which still open by name. */
	if (child[0] == '.')
		return -ENOENT;
	TRY(find_child(fs, handle->node, child, &found, err));
	facts = place_facts(&found);
	out->attr = lookup_stat(node_inode(handle->node, child, facts.stamp), &facts);
	if (snprintf(name->text, sizeof(name->text), "%s%c", child,
		     handle->snapshot && clashes(child) ? CLASH_MARK : '\0') < 0)
		return -ENOENT;
	return 1;
}

struct scouting {
	struct fs *fs;
	struct handle *handle;
	size_t first;
};

static int scout(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct scouting *scouting = arg;
	struct handle *handle = scouting->handle;

	list_child(scouting->fs, handle, handle->children.names.items[scouting->first + index],
		   &(struct entry_name){ 0 }, &(struct fuse_entry_param){ 0 }, err);
	return 0;
}

/* The listing then finds the server's answers remembered, and reports any failure itself. */
static void scout_ahead(struct fs *fs, struct handle *handle, size_t first)
{
	struct workers *workers = workers_new(SCOUTS);

	if (workers)
		workers_for(workers, MIN(handle->children.names.count - first, SCOUTS), SCOUTS,
			    scout, &(struct scouting){ fs, handle, first }, NULL, NULL);
	workers_free(workers);
}

int lookup_listed(struct fs *fs, struct handle *handle, size_t position, struct entry_name *name,
		  struct fuse_entry_param *out, struct ckptfs_error *err)
{
	struct node *parent = handle->node;
	struct snapshot *snapshot = handle->snapshot;
	struct entry folder = parent->facts.entry, entry;
	struct facts facts;
	int rc;

	*out = (struct fuse_entry_param){ 0 };
	if (position < handle->children.names.count) {
		if (position % SCOUTS == 0 && path_is_url(handle->children.path))
			scout_ahead(fs, handle, position);
		return list_child(fs, handle, handle->children.names.items[position], name, out,
				  err);
	}
	position -= handle->children.names.count;
	rc = snapshot ? directory_name(snapshot, folder, position, name, err) : 0;
	if (rc <= 0)
		return rc;
	TRY(directory_find(snapshot, folder, name->text, &entry, err));
	facts = entry_facts(snapshot, entry);
	out->attr = lookup_stat(node_inode(parent, name->text, facts.stamp), &facts);
	/* The size of a manifest or a value is known only once it has been written out. */
	if (folder.kind == KIND_PLACE || folder.kind == KIND_VALUES)
		return 1;
	TRY(measure(fs, snapshot, name->text, &facts, err));
	TRY(make_reply(fs, parent, name->text, &facts, NULL, out, err));
	return 1;
}
