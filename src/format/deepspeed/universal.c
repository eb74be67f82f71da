/*
 * What ds_to_universal writes: zero/NAME/STATE.pt for each parameter, with fp32.pt for its master.
 * Each is a flat tensor, or a dict whose "param" has the parameter's shape.
 */
#include "format/deepspeed/save.h"
#include "format/folder.h"

#define MASTER "fp32"

static int add_settings(struct save *save, const struct opened *from)
{
	const struct pickle *pickle = &from->file->pickle;

	return save_add_settings(save, from, pickle_field(pickle, pickle->root, "param_groups"));
}

/* The list has the same number of files for each of the group's parameters. */
static int add_state(struct save *save, const struct opened *from)
{
	const struct parameter *parameter = &save->group->parameters.items[save->turn / save->each];
	const struct pickle *pickle = &from->file->pickle;
	pickle_ref ref = pickle_field(pickle, pickle->root, "param") ?: pickle->root;
	const char *file = file_name(&from->entry->file);
	char state[MAX_STATE_NAME + 1];
	struct tensor *tensor;
	struct vector vector;

	snprintf(state, sizeof(state), "%.*s", (int)(strlen(file) - strlen(".pt")), file);
	if (!strcmp(state, "step"))
		return save_add_whole(save, parameter->name, state, from, ref);
	TRY(vector_find(save, from, ref, parameter->name, &vector));
	if (vector.count != parameter->count)
		return error_set(save->err, EBADMSG,
				 "%s: it has %" PRIu64
				 " values, but the model states call for %" PRIu64,
				 from->entry->file.path, vector.count, parameter->count);
	TRY(save_tensor(save, parameter, strcmp(state, MASTER) ? state : NULL, &vector, &tensor));
	return save_place(save, tensor, 0, &vector, 0, vector.count);
}

static int add_path(struct save *save, struct string_list *paths, const char *name,
		    const char *file)
{
	CLEANUP(buf_free) struct buf path = { 0 };

	buf_printf(&path, "%szero/%s%s%s", save->files.folder, name, *file ? "/" : "", file);
	return buf_check(&path, save->err) ?: names_add(paths, path.data, save->err);
}

/* The first parameter's folder shows which states the whole group has. */
static int find_states(struct save *save, const char *first, struct string_list *states)
{
	CLEANUP(listing_free) struct listing folder = { 0 };
	CLEANUP(buf_free) struct buf path = { 0 };

	buf_printf(&path, "%szero/%s", save->files.folder, first);
	TRY(buf_check(&path, save->err));
	TRY(step_list(save->catalog, path.data, &folder, save->err));
	TRY(names_add(states, MASTER ".pt", save->err));
	for (size_t i = 0; i < folder.names.count && states->count < MAX_STATES; i++) {
		const char *name = folder.names.items[i];

		if (name[0] != '.' && has_suffix(name, ".pt") && strlen(name) <= MAX_STATE_NAME &&
		    strcmp(name, MASTER ".pt") != 0)
			TRY(names_add(states, name, save->err));
	}
	return 0;
}

static int add_group(struct save *save, const struct group *group)
{
	CLEANUP(string_list_free) struct string_list states = { 0 }, paths = { 0 };

	TRY(find_states(save, group->parameters.items[0].name, &states));
	for (size_t i = 0; i < group->parameters.count; i++)
		for (size_t s = 0; s < states.count; s++)
			TRY(add_path(save, &paths, group->parameters.items[i].name,
				     states.items[s]));
	save->group = group;
	save->each = states.count;
	return save_read_each(save, &paths, add_state);
}

int universal_scan(struct save *save)
{
	CLEANUP(string_list_free) struct string_list settings = { 0 };

	for (size_t i = 0; i < save->groups.count; i++)
		if (save->groups.items[i].parameters.count)
			TRY(add_group(save, &save->groups.items[i]));
	TRY(add_path(save, &settings, "optimizer_state.pt", ""));
	return save_read_each(save, &settings, add_settings);
}
