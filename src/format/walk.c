#include "format/walk.h"

#include "base/workers.h"

#define SCOUTS 32 /* the names in a folder on a server that are looked at side by side */

struct walk {
	struct walker walker;
	/* The folders entered so far, so that links can neither loop nor multiply the work. */
	struct table seen;
	struct arena keys;
	struct workers *scouts;
};

static void walk_free(struct walk *walk)
{
	table_free(&walk->seen);
	arena_free(&walk->keys);
	workers_free(walk->scouts);
}

/* 1 the first time, 0 afterwards. */
static int first_entry(struct walk *walk, const struct stat *status, struct ckptfs_error *err)
{
	const uint64_t id[] = { status->st_dev, status->st_ino };
	const void *key = arena_copy(&walk->keys, id, sizeof(id));
	int rc = key ? table_put(&walk->seen, key, sizeof(id), walk) : -ENOMEM;

	return rc == -ENOMEM ? error_no_memory(err) : rc == 0;
}

/* A hub cache's blobs are the files of its snapshots, without their names. */
static bool is_skipped(const struct listing *folder, const char *name)
{
	return name[0] == '.' || format_part_kind(name) ||
	       (!strcmp(name, "blobs") && names_find(&folder->names, "snapshots"));
}

static int skip(const struct walk *walk, const char *path, int code, struct ckptfs_error *err)
{
	return walk->walker.skip ? walk->walker.skip(walk->walker.arg, path, code, err) : 0;
}

struct scouting {
	const struct listing *folder;
	const struct string_list *members;
	size_t first;
	uint64_t horizon;
};

/* Asks what the walk will ask of one name, and of the other files in a checkpoint's folder. */
static int scout(void *arg, size_t index, struct ckptfs_error *err)
{
	const struct scouting *scouting = arg;
	const char *name = scouting->folder->names.items[scouting->first + index];
	AUTO_FREE char *path = path_join(scouting->folder->path, name);
	CLEANUP(survey_free) struct survey survey = { 0 };
	CLEANUP(string_list_free) struct string_list others = { 0 };

	SAME_LOOK(scouting->horizon);
	if (!path || names_find(scouting->members, name) || is_skipped(scouting->folder, name))
		return 0;
	TRY(format_survey(path, &survey, err));
	for (size_t i = 0; survey.format && i < MIN(survey.folder.names.count, SCOUTS); i++) {
		name = survey.folder.names.items[i];
		if (!names_find(&survey.members, name) && !is_skipped(&survey.folder, name))
			TRY(names_add(&others, name, err));
	}
	path_expect(path, &others, NULL);
	return 0;
}

/* A server's answers are remembered, so the walk then waits for none. It finds failures itself. */
static void scout_ahead(const struct walk *walk, const struct listing *folder,
			const struct string_list *members, size_t first)
{
	workers_for(walk->scouts, MIN(folder->names.count - first, SCOUTS), SCOUTS, scout,
		    &(struct scouting){ folder, members, first, look_horizon() }, NULL, NULL);
}

static int walk_path(struct walk *walk, const char *path, bool is_root, struct ckptfs_error *err);

/* Links come last, so that a step is found under its own name and not as "latest". */
static int walk_folder(struct walk *walk, const struct listing *folder,
		       const struct string_list *members, struct ckptfs_error *err)
{
	CLEANUP(string_list_free) struct string_list links = { 0 };

	for (size_t i = 0; i < folder->names.count; i++) {
		const char *name = folder->names.items[i];
		AUTO_FREE char *child = NULL;

		if (walk->scouts && i % SCOUTS == 0)
			scout_ahead(walk, folder, members, i);
		if (names_find(members, name))
			continue;
		child = path_join(folder->path, name);
		if (!child)
			return error_no_memory(err);
		if (is_skipped(folder, name))
			TRY(skip(walk, child, 0, err));
		else if (path_is_link(child))
			TRY(names_add(&links, child, err));
		else
			TRY(walk_path(walk, child, false, err));
	}
	for (size_t i = 0; i < links.count; i++)
		TRY(walk_path(walk, links.items[i], false, err));
	return 0;
}

static int walk_path(struct walk *walk, const char *path, bool is_root, struct ckptfs_error *err)
{
	CLEANUP(survey_free) struct survey survey = { 0 };
	CLEANUP(listing_free) struct listing folder = { 0 };
	const struct walker *walker = &walk->walker;
	struct stat status;
	int rc;

	rc = path_stat(path, &status, err);
	if (rc < 0)
		return is_root || rc == -EIO || rc == -ECANCELED ? rc : skip(walk, path, -rc, err);
	rc = S_ISDIR(status.st_mode) ? first_entry(walk, &status, err) : 1;
	if (rc <= 0)
		return rc;
	rc = format_survey(path, &survey, err);
	/* What is forbidden or has just been deleted does not stop the rest of a tree. */
	if (!is_root && (rc == -EACCES || rc == -ENOENT || rc == -ESTALE))
		return skip(walk, path, -rc, err);
	TRY(rc);
	if (S_ISDIR(status.st_mode))
		TRY(listing_read(&folder, path, err));
	if (S_ISDIR(status.st_mode) && walker->list)
		TRY(walker->list(walker->arg, &folder, &survey.members, err));
	if (survey.format ||
	    (is_root && S_ISREG(status.st_mode) && format_is_description(basename(path))))
		TRY(walker->visit(walker->arg, path, err));
	else if (!S_ISDIR(status.st_mode))
		TRY(skip(walk, path, 0, err));
	return walk_folder(walk, &folder, &survey.members, err);
}

int walker_run(const struct walker *walker, const char *path, struct ckptfs_error *err)
{
	CLEANUP(walk_free) struct walk walk = { .walker = *walker };

	ONE_LOOK;
	if (path_is_url(path) && !(walk.scouts = workers_new(SCOUTS)))
		return error_no_memory(err);
	return walk_path(&walk, path, true, err);
}

int format_walk(const char *path, int (*visit)(void *arg, const char *path, struct ckptfs_error *),
		void *arg, struct ckptfs_error *err)
{
	return walker_run(&(struct walker){ .visit = visit, .arg = arg }, path, err);
}
