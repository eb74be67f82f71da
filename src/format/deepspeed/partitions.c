/*
 * ZeRO's own files. For each group of parameters, each rank has a flat vector of FP32 masters, and
 * one like it for each of the optimizer's states.
 *
 * In stages 1 and 2 the parameters follow one another, and that sequence is cut among the ranks
 * wherever it falls. In stage 3 each parameter is padded and cut into equal shares, and a rank's
 * vector is its shares in turn.
 */
#include "format/deepspeed/save.h"

/* One rank's part of one group. */
struct partition {
	struct save *save;
	const struct opened *from;
	size_t rank, world, index;
	struct group *group;
	pickle_ref gaps; /* in stages 1 and 2: what follows each parameter, if it is aligned */
};

static uint64_t count_at(const struct pickle *pickle, pickle_ref list, size_t index)
{
	int64_t count;

	return pickle_int(pickle, pickle_item(pickle, list, index), &count) ? (uint32_t)count : 0;
}

static uint64_t room_of(const struct partition *part, size_t i)
{
	uint64_t count = part->group->parameters.items[i].count;

	return part->save->files.partitions_weights ?
		       div_up(count, part->world) :
		       count + count_at(&part->from->file->pickle, part->gaps, i);
}

static int place_share(const struct partition *part, const struct parameter *parameter,
		       struct tensor *tensor, const struct vector *vector, uint64_t from)
{
	uint64_t share = div_up(parameter->count, part->world);
	uint64_t first = MIN(part->rank * share, parameter->count);

	return save_place(part->save, tensor, first, vector, from,
			  MIN(share, parameter->count - first));
}

static int spread(const struct partition *part, const char *state, const struct vector *vector)
{
	bool has_shares = part->save->files.partitions_weights;
	uint64_t begin = part->group->filled, at = 0;

	for (size_t i = 0; i < part->group->parameters.count; at += room_of(part, i++)) {
		const struct parameter *parameter = &part->group->parameters.items[i];
		uint64_t low = MAX(at, begin);
		uint64_t high = MIN(at + parameter->count, begin + vector->count);
		struct tensor *tensor;

		if (!has_shares && part->rank && low >= high)
			continue;
		TRY(save_tensor(part->save, parameter, state, vector, &tensor));
		if (has_shares)
			TRY(place_share(part, parameter, tensor, vector, at));
		else if (low < high)
			TRY(save_place(part->save, tensor, low - at, vector, low - begin,
				       high - low));
	}
	return 0;
}

static int check_size(const struct partition *part, const struct vector *masters)
{
	uint64_t needed = 0, held = part->group->filled + masters->count, unit = 2 * part->world;
	bool fits = true;

	for (size_t i = 0; i < part->group->parameters.count; i++)
		fits &= !__builtin_add_overflow(needed, room_of(part, i), &needed);
	if (part->save->files.partitions_weights)
		fits &= held == needed;
	else if (part->rank + 1 == part->world)
		fits &= held >= needed && div_up(held, unit) == div_up(needed, unit);
	return fits ? 0 :
		      error_set(part->save->err, EBADMSG,
				"%s: group %zu has %" PRIu64
				" values, but the model states call for %" PRIu64,
				part->from->entry->file.path, part->index, held, needed);
}

/* What is not one value for each master, such as a quantizer's table, stays the rank's own. */
static int add_own_state(const struct partition *part, const char *key, pickle_ref ref)
{
	char group[32], state[MAX_STATE_NAME + 32];

	snprintf(group, sizeof(group), "group%zu", part->index);
	snprintf(state, sizeof(state), "%s@rank%zu", key, part->rank);
	return save_add_whole(part->save, group, state, part->from, ref);
}

static int add_state(const struct partition *part, const char *key, pickle_ref ref,
		     const struct vector *masters, uint64_t padding)
{
	const struct pickle *pickle = &part->from->file->pickle;
	struct vector vector = { 0 };

	if (torch_is_tensor(pickle, ref))
		TRY(vector_find(part->save, part->from, ref, key, &vector));
	else if (pickle_type(pickle, ref) != PICKLE_INT)
		return 0;
	if (!vector.tensor.ndim) {
		for (size_t i = 0; !part->rank && i < part->group->parameters.count; i++)
			TRY(save_add_whole(part->save, part->group->parameters.items[i].name, key,
					   part->from, ref));
		return 0;
	}
	if (vector.tensor.ndim > 1 ||
	    (vector.count != masters->count && vector.count != masters->count + padding))
		return add_own_state(part, key, ref);
	vector.count = masters->count;
	return spread(part, key, &vector);
}

static int add_states(const struct partition *part, pickle_ref states, const struct vector *masters,
		      uint64_t padding)
{
	const struct pickle *pickle = &part->from->file->pickle;
	struct pickle_items pairs = pickle_pairs(pickle, states);

	for (size_t i = 0; i < pairs.count; i += 2) {
		const char *key = pickle_string(pickle, pairs.at[i]);

		if (!key || strlen(key) > MAX_STATE_NAME || i / 2 >= MAX_STATES)
			return error_set(part->save->err, ENOTSUP,
					 "%s: the optimizer's states are too many or oddly named",
					 part->from->entry->file.path);
		TRY(add_state(part, key, pairs.at[i + 1], masters, padding));
	}
	return 0;
}

/*
 * An optimizer's state dict numbers the groups that have a state, in order, and `*next` is the
 * first that has not been taken. An elastic checkpoint has a list instead.
 */
static pickle_ref states_of(const struct pickle *pickle, pickle_ref optimizer, size_t group,
			    size_t *next)
{
	struct pickle_items pairs = pickle_pairs(pickle, pickle_field(pickle, optimizer, "state"));
	int64_t number;

	for (size_t turn = 0; turn < pairs.count; turn += 2) {
		size_t i = (*next + turn) % pairs.count;

		if (pickle_int(pickle, pairs.at[i], &number) && (uint64_t)number == group) {
			*next = i + 2;
			return pairs.at[i + 1];
		}
	}
	return pickle_item(pickle, optimizer, group);
}

/* A folder that is being overwritten has ranks of two steps. A scalar's CRC stands for it. */
static int check_step(const struct partition *part, pickle_ref ref)
{
	const struct pickle *pickle = &part->from->file->pickle;
	struct save *save = part->save;
	struct vector scalar;
	int64_t step = 0;

	if (!pickle_int(pickle, ref, &step) && torch_is_tensor(pickle, ref)) {
		TRY(vector_find(save, part->from, ref, "step", &scalar));
		step = scalar.extent.crc;
	}
	if (part->rank && step != save->step)
		return error_set(save->err, EBADMSG, "%s: it is of another step than rank 0's file",
				 part->from->entry->file.path);
	save->step = step;
	return 0;
}

static int check_world(struct save *save, const struct opened *from, pickle_ref zero)
{
	const struct pickle *pickle = &from->file->pickle;
	pickle_ref counts = pickle_field(pickle, zero, "partition_count");
	struct pickle_items each = pickle_items(pickle, counts);
	const struct string_list *names = &save->files.optimizers;
	const char *where = from->entry->file.path;
	bool has_experts = pickle_field(pickle, zero, "ds_zero_partition_groups");
	int64_t world;

	for (size_t i = 1; i < each.count; i++)
		has_experts |= each.at[i] != each.at[0];
	if (has_experts)
		return error_set(save->err, ENOTSUP, "%s: DeepSpeed's MoE saves are not supported",
				 where);
	if (!pickle_int(pickle, each.count ? each.at[0] : counts, &world) || world < 1)
		return error_set(save->err, EBADMSG, "%s: not the optimizer states of ZeRO", where);
	if ((uint64_t)world < names->count)
		return error_set(save->err, EBADMSG,
				 "%s: it mixes two saves: %s is of %" PRId64 " ranks, not %zu",
				 save->catalog->path, names->items[save->turn], world,
				 names->count);
	if ((uint64_t)world > names->count)
		return step_lacks_rank(save->catalog, names->count, names->items[0], save->err);
	return 0;
}

static int add_rank(struct save *save, const struct opened *from)
{
	const struct pickle *pickle = &from->file->pickle;
	bool has_shares = save->files.partitions_weights;
	const char *key = has_shares ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
	pickle_ref zero = pickle_field(pickle, pickle->root, "optimizer_state_dict");
	pickle_ref vectors = pickle_field(pickle, zero, key);
	pickle_ref gaps = pickle_field(pickle, zero, "param_alignment_paddings");
	pickle_ref paddings = pickle_field(pickle, zero, "group_paddings");
	pickle_ref optimizer = pickle_field(
		pickle, zero, has_shares ? "optimizer_state_dict" : "base_optimizer_state");
	struct partition part = { save, from, save->turn, .world = save->files.optimizers.count };
	size_t next = 0;

	TRY(check_world(save, from, zero));
	if (pickle_items(pickle, vectors).count != save->groups.count)
		return error_set(save->err, EBADMSG,
				 "%s: its %s are not the %zu groups of the model states",
				 from->entry->file.path, key, save->groups.count);
	for (; part.index < save->groups.count; part.index++) {
		pickle_ref states = states_of(pickle, optimizer, part.index, &next);
		struct vector masters;

		part.group = &save->groups.items[part.index];
		part.gaps = pickle_item(pickle, gaps, part.index);
		if (!part.index)
			TRY(check_step(&part, pickle_field(pickle, states, "step")));
		TRY(vector_find(save, from, pickle_item(pickle, vectors, part.index), key,
				&masters));
		TRY(check_size(&part, &masters));
		TRY(spread(&part, NULL, &masters));
		TRY(add_states(&part, states, &masters, count_at(pickle, paddings, part.index)));
		part.group->filled += has_shares ? 0 : masters.count;
	}
	return part.rank ? 0 :
			   save_add_settings(save, from,
					     pickle_field(pickle, optimizer, "param_groups"));
}

int partitions_scan(struct save *save)
{
	const struct step_files *files = &save->files;

	if (!files->optimizers.count)
		return error_set(
			save->err, EBADMSG,
			"%s: the *_optim_states.pt files, which hold the FP32 weights, are missing%s",
			save->catalog->path,
			files->partitions_weights ? "" :
						    "; the model states' file opens by itself");
	TRY(save_read_each(save, &files->optimizers, add_rank));
	if (files->partitions_weights && files->models.count > files->optimizers.count)
		return error_set(save->err, EBADMSG, "%s: it mixes two saves: %s has no optimizer",
				 save->catalog->path, files->models.items[files->optimizers.count]);
	if (files->partitions_weights && files->models.count < files->optimizers.count)
		return step_lacks_rank(save->catalog, files->models.count, files->models.items[0],
				       save->err);
	return 0;
}

static int add_frozen(struct save *save, const struct opened *from)
{
	const struct pickle *pickle = &from->file->pickle;
	struct pickle_items pairs =
		pickle_pairs(pickle, pickle_field(pickle, pickle->root, "frozen_param_fragments"));
	struct partition part = { save, from, save->turn, .world = save->files.models.count };

	for (size_t i = 0; i < save->frozen.parameters.count; i++) {
		const struct parameter *parameter = &save->frozen.parameters.items[i];
		bool is_there = 2 * i < pairs.count &&
				pickle_string_is(pickle, pairs.at[2 * i], parameter->name);
		struct tensor *tensor;
		struct vector share;

		TRY(vector_find(save, from, is_there ? pairs.at[2 * i + 1] : 0, parameter->name,
				&share));
		if (share.count != div_up(parameter->count, part.world))
			return error_set(save->err, EBADMSG,
					 "%s: tensor '%s': it is not the share of one of %zu ranks",
					 from->entry->file.path, parameter->name, part.world);
		TRY(save_tensor(save, parameter, NULL, &share, &tensor));
		TRY(place_share(&part, parameter, tensor, &share, 0));
	}
	return 0;
}

int partitions_scan_frozen(struct save *save)
{
	return save_read_each(save, &save->files.models, add_frozen);
}
