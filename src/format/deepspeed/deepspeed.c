/*
 * DeepSpeed. The model states name the parameters and give their shapes, and the optimizer's files
 * hold their FP32 masters. It is shown as module.NAME and optimizer.NAME.STATE, in their true
 * shapes, beside whatever else the model states hold.
 */
#include "format/deepspeed/save.h"
#include "format/faults.h"
#include "format/folder.h"
#include "format/torch/entries.h"
#include "format/torch/verify.h"

#define MODULE "module."

/* NULL unless it is a string that can be part of a name. */
static const char *name_of(const struct pickle *pickle, pickle_ref ref)
{
	const char *name = pickle_string(pickle, ref);

	return name && pickle_count(pickle, ref) <= MAX_NAME_LEN &&
			       strlen(name) == pickle_count(pickle, ref) ?
		       name :
		       NULL;
}

static pickle_ref field_of(const struct save *save, const char *key)
{
	return pickle_field(&save->model.pickle, save->model.pickle.root, key);
}

static int take_shape(const struct pickle *pickle, pickle_ref ref, struct parameter *parameter,
		      struct ckptfs_error *err)
{
	TRY(parameter->ndim = torch_terms_decode(pickle, ref, CKPTFS_F32, parameter->shape, err));
	parameter->count = 1;
	for (int d = 0; d < parameter->ndim; d++)
		if (__builtin_mul_overflow(parameter->count, (uint64_t)parameter->shape[d],
					   &parameter->count) ||
		    parameter->count > MAX_TENSOR_BYTES)
			return error_set(err, EFBIG, "its size overflows the limit of 2^50 bytes");
	return 0;
}

static int take_group(struct save *save, pickle_ref shapes, struct table *seen, struct group *group)
{
	const struct pickle *pickle = &save->model.pickle;
	struct pickle_items pairs = pickle_pairs(pickle, shapes);
	const char *where = save->model.source->name;

	for (size_t i = 0; i < pairs.count; i += 2) {
		const char *name = name_of(pickle, pairs.at[i]);
		int rc = name ? table_put(seen, name, strlen(name), save) : -EEXIST;
		struct parameter *parameter = rc ? NULL : ARRAY_PUSH(&group->parameters);

		if (rc == -EEXIST)
			return error_set(save->err, EBADMSG,
					 "%s: a parameter's name is repeated or is no string",
					 where);
		if (!parameter)
			return error_no_memory(save->err);
		parameter->name = name;
		TRY(blame_entry(save->err,
				take_shape(pickle, pairs.at[i + 1], parameter, save->err), where,
				"tensor", name));
	}
	return 0;
}

/* Before stage 3, what is frozen is whole in `module`. */
static int take_groups(struct save *save)
{
	const struct pickle *pickle = &save->model.pickle;
	struct pickle_items groups = pickle_items(pickle, field_of(save, "param_shapes"));
	CLEANUP(table_free) struct table seen = { 0 };

	for (size_t i = 0; i < groups.count; i++) {
		struct group *group = ARRAY_PUSH(&save->groups);

		if (!group)
			return error_no_memory(save->err);
		TRY(take_group(save, groups.at[i], &seen, group));
	}
	return save->files.partitions_weights ?
		       take_group(save, field_of(save, "frozen_param_shapes"), &seen,
				  &save->frozen) :
		       0;
}

static bool exceeds(const struct pickle *pickle, pickle_ref ref, size_t limit)
{
	int64_t number;

	return pickle_int(pickle, ref, &number) && number > (int64_t)limit;
}

/* The names of a folder's files show these too, unless some of them are gone. */
static int check_kind(const struct save *save)
{
	const struct pickle *pickle = &save->model.pickle;
	pickle_ref degrees = field_of(save, "checkpoint_parallel_dimensions");
	const char *where = save->model.source->name, *kind = NULL;
	const struct step_files *files = &save->files;

	if (!field_of(save, "module"))
		return error_set(save->err, EBADMSG, "%s: not DeepSpeed's model states", where);
	if (!pickle_is_given(pickle, field_of(save, "module")))
		kind = "pipeline-parallel";
	else if (exceeds(pickle,
			 pickle_field(pickle, degrees, "tp_degree") ?:
								      field_of(save, "mp_world_size"),
			 1))
		kind = "tensor-parallel";
	else if (pickle_items(pickle, field_of(save, "ds_autoep_layers")).count)
		kind = "MoE";
	if (kind)
		return error_set(save->err, ENOTSUP, "%s: DeepSpeed's %s saves are not supported",
				 where, kind);
	if (files->is_universal && files->partitions_weights &&
	    exceeds(pickle, field_of(save, "dp_world_size"), files->models.count))
		return step_lacks_rank(save->catalog, files->models.count, files->models.items[0],
				       save->err);
	return 0;
}

static int add_alias(struct save *save, const char *alias, const struct tensor *tensor)
{
	struct tensor *copy;

	TRY(save_name(save, alias, NULL));
	if (catalog_tensor(save->catalog, save->name.data, save->name.len))
		return 0;
	TRY(allowance_spend(&save->allowance, tensor->chunks.count + save->name.len, save->err));
	TRY(catalog_add_tensor(save->catalog, save->model.source->name, save->name.data,
			       save->name.len, tensor->stored, tensor->ndim, tensor->shape, &copy,
			       save->err));
	for (size_t i = 0; i < tensor->chunks.count; i++) {
		const struct chunk *from = &tensor->chunks.items[i];
		const struct item *item = &from->item;
		struct chunk *chunk;

		TRY(catalog_add_chunk(save->catalog, copy, from->start, from->size, item, &chunk,
				      save->err));
		TRY(chunk_place(copy, chunk, item->store, item->offset, item->length, NULL,
				from->layout->fixups, save->err));
	}
	return save_keep_nesting(save, &copy->nesting);
}

/* In stage 3, an alias of what exclude_frozen_parameters left out is left out too. */
static int add_aliases(struct save *save)
{
	const struct pickle *pickle = &save->model.pickle;
	struct pickle_items pairs = pickle_pairs(pickle, field_of(save, "shared_params"));

	for (size_t i = 0; i < pairs.count; i += 2) {
		const char *alias = name_of(pickle, pairs.at[i]);
		const struct tensor *tensor;

		TRY(save_name(save, name_of(pickle, pairs.at[i + 1]) ?: "", NULL));
		tensor = catalog_tensor(save->catalog, save->name.data, save->name.len);
		if (alias && tensor)
			TRY(add_alias(save, alias, tensor));
		else if (alias && save->files.partitions_weights &&
			 table_put(&save->left_out, alias, strlen(alias), save) == -ENOMEM)
			return error_no_memory(save->err);
	}
	return 0;
}

static bool is_wanted(void *arg, const char *name, size_t len)
{
	static const char *const described[] = { "param_shapes",  "frozen_param_shapes",
						 "shared_params", "frozen_param_fragments",
						 "buffer_names",  "optimizer" };
	const struct save *save = arg;
	size_t prefix = strlen(MODULE);

	for (size_t i = 0; save->groups.count && i < COUNT_OF(described); i++)
		if (!strcmp(name, described[i]))
			return false;
	return len < prefix || memcmp(name, MODULE, prefix) != 0 ||
	       !(catalog_tensor(save->catalog, name, len) ||
		 catalog_value(save->catalog, name, len) ||
		 table_get(&save->left_out, name + prefix, len - prefix));
}

/* Stage 3 empties every parameter in `module`, even one that it then saves nowhere. */
static int refuse_emptied(struct save *save)
{
	const struct pickle *pickle = &save->model.pickle;
	struct pickle_items buffers = pickle_items(pickle, field_of(save, "buffer_names"));
	struct pickle_items pairs = pickle_pairs(pickle, field_of(save, "module"));
	CLEANUP(table_free) struct table kept = { 0 };
	struct ckptfs_error fault;

	for (size_t i = 0; i < buffers.count; i++) {
		const char *name = name_of(pickle, buffers.at[i]);

		if (name && table_put(&kept, name, strlen(name), save) == -ENOMEM)
			return error_no_memory(save->err);
	}
	error_format(&fault, ENOTSUP, "ZeRO-3 saved none of its values, as no optimizer had it");
	for (size_t i = 0; i < pairs.count; i += 2) {
		const char *name = name_of(pickle, pairs.at[i]);
		struct torch_tensor stored;

		if (!name || table_get(&kept, name, strlen(name)) ||
		    torch_tensor_decode(pickle, pairs.at[i + 1], &stored, NULL) < 0 ||
		    stored.ndim != 1 || stored.shape[0])
			continue;
		TRY(save_name(save, name, NULL));
		if (is_wanted(save, save->name.data, save->name.len))
			TRY(unsupported_add(save->catalog, save->model.source->name,
					    save->name.data, save->name.len, &fault, save->err));
	}
	return 0;
}

static int read_save(struct save *save, const struct catalog_file *entry)
{
	const struct step_files *files = &save->files;
	struct torch_part rest = { entry, &save->model, save->model.pickle.root,
				   .is_wanted = is_wanted, .arg = save };

	save->allowance = allowance_of(&save->model.pickle);
	TRY(check_kind(save));
	TRY(take_groups(save));
	/* Without ZeRO, the model states are all that there is. */
	if (files->is_universal)
		TRY(universal_scan(save));
	else if (save->groups.count || files->optimizers.count || files->partitions_weights)
		TRY(partitions_scan(save));
	if (files->partitions_weights)
		TRY(partitions_scan_frozen(save));
	TRY(add_aliases(save));
	if (files->partitions_weights)
		TRY(refuse_emptied(save));
	return torch_add_part(save->catalog, &rest, save->err);
}

static int scan(struct catalog *catalog, const struct string_list *members,
		struct ckptfs_error *err)
{
	CLEANUP(save_free) struct save save = { .catalog = catalog, .err = err };
	CLEANUP(io_free) struct io io = { 0 };
	struct catalog_file *entry;
	struct source source;

	TRY(step_files_find(catalog, members, &save.files, err));
	TRY(folder_add_file(catalog, save.files.models.items[0], FILE_METADATA, &entry, &io, err));
	source = source_of_file(&entry->file, &io);
	TRY(torch_file_read(&save.model, &source, err));
	return read_save(&save, entry);
}

const struct format format_deepspeed = {
	.name = "deepspeed",
	.probe_folder = step_probe,
	.scan = scan,
	.after_head = torch_file_directory_range,
	.has_crcs = true,
	.verify = torch_verify,
};
