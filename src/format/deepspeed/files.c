#include "format/deepspeed/files.h"

#include <stdio.h>

#include "format/foreign.h"

#define WHOLE_MODEL "mp_rank_00_model_states.pt"
#define OPTIMIZER "mp_rank_00_optim_states.pt"
#define UNIVERSAL "zero"

void step_files_free(struct step_files *files)
{
	free(files->folder);
	string_list_free(&files->models);
	string_list_free(&files->optimizers);
}

/* The number in a name that is `before`, digits and `after`, or else -1. */
static long number_in(const char *name, const char *before, const char *after)
{
	size_t len = strlen(before);
	size_t digits = strncmp(name, before, len) ? 0 : strspn(name + len, "0123456789");

	return digits && digits < 10 && !strcmp(name + len + digits, after) ?
		       strtol(name + len, NULL, 10) :
		       -1;
}

static long model_rank(const char *name)
{
	return strcmp(name, WHOLE_MODEL) ? number_in(name, "zero_pp_rank_", "_" WHOLE_MODEL) : 0;
}

static long optimizer_rank(const char *name)
{
	return MAX(number_in(name, "zero_pp_rank_", "_" OPTIMIZER),
		   number_in(name, "bf16_zero_pp_rank_", "_" OPTIMIZER));
}

static bool is_tag(const char *name)
{
	return number_in(name, "global_step", "") >= 0;
}

/* The Trainer gives each step a folder of its own, so `latest` has nothing to add there. */
static int probe_trainer(const struct listing *folder, struct string_list *members,
			 struct ckptfs_error *err)
{
	for (size_t i = 0; i < folder->names.count; i++)
		if (is_tag(folder->names.items[i]))
			TRY(names_add(members, folder->names.items[i], err));
	if (members->count != 1)
		return 0;
	return listing_has(folder, "latest") ? names_add(members, "latest", err) ?: 1 : 1;
}

static int probe_own(const struct listing *folder, struct string_list *members,
		     struct ckptfs_error *err)
{
	for (size_t i = 0; i < folder->names.count; i++) {
		const char *name = folder->names.items[i];

		if (model_rank(name) >= 0 || optimizer_rank(name) >= 0)
			TRY(names_add(members, name, err));
	}
	if (members->count && listing_has(folder, UNIVERSAL))
		TRY(names_add(members, UNIVERSAL, err));
	return members->count && !foreign_folder_kind(folder);
}

int step_probe(const struct listing *folder, struct string_list *members, struct ckptfs_error *err)
{
	int found = probe_own(folder, members, err);

	if (found || members->count || !listing_has(folder, "trainer_state.json"))
		return found;
	return probe_trainer(folder, members, err);
}

int step_list(const struct catalog *catalog, const char *name, struct listing *out,
	      struct ckptfs_error *err)
{
	AUTO_FREE char *path = path_join(catalog->path, name);
	int rc;

	if (!path)
		return error_no_memory(err);
	TRY(folder_check_name(catalog, name, err));
	if (catalog->guard.check)
		TRY(catalog->guard.check(catalog->guard.arg, path, NULL, err));
	rc = listing_read(out, path, err);
	out->path = NULL;
	return rc == -ENOENT ? error_set(err, EBADMSG, "%s: this folder is missing", path) : rc;
}

int step_lacks_rank(const struct catalog *catalog, size_t rank, const char *like,
		    struct ckptfs_error *err)
{
	return error_set(err, EBADMSG, "%s: rank %zu is missing from the files like %s",
			 catalog->path, rank, like);
}

static int add_rank(const struct catalog *catalog, const char *folder, const char *name, long rank,
		    struct string_list *ranks, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf path = { 0 };

	if (rank < 0)
		return 0;
	buf_printf(&path, "%s%s", folder, name);
	TRY(buf_check(&path, err));
	if ((size_t)rank < ranks->count)
		return error_set(err, EBADMSG, "%s: it mixes two saves, of %s and of %s",
				 catalog->path, ranks->items[rank], path.data);
	if ((size_t)rank > ranks->count)
		return step_lacks_rank(catalog, ranks->count, path.data, err);
	return names_add(ranks, path.data, err);
}

int step_files_find(const struct catalog *catalog, const struct string_list *members,
		    struct step_files *files, struct ckptfs_error *err)
{
	const char *tag = is_tag(members->items[0]) ? members->items[0] : "";
	CLEANUP(listing_free) struct listing own = { 0 };

	if (asprintf(&files->folder, "%s%s", tag, *tag ? "/" : "") < 0) {
		files->folder = NULL;
		return error_no_memory(err);
	}
	if (*tag) {
		TRY(step_list(catalog, tag, &own, err));
		members = &own.names;
	}
	if (foreign_folder_kind(&own))
		return error_set(err, ENOTSUP, "%s: not a checkpoint that ckptfs reads: it is %s",
				 catalog->path, foreign_folder_kind(&own));
	for (size_t i = 0; i < members->count; i++) {
		const char *name = members->items[i];

		TRY(add_rank(catalog, files->folder, name, model_rank(name), &files->models, err));
		TRY(add_rank(catalog, files->folder, name, optimizer_rank(name), &files->optimizers,
			     err));
	}
	files->partitions_weights = !names_find(members, WHOLE_MODEL);
	files->is_universal = !files->optimizers.count && names_find(members, UNIVERSAL);
	return files->models.count ? 0 : step_lacks_rank(catalog, 0, "*" WHOLE_MODEL, err);
}
