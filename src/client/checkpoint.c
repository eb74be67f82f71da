/* Opening a checkpoint and describing what it holds. */
#include "client/checkpoint.h"

#include <fcntl.h>

#include "format/format.h"
#include "recipe/recipe.h"
#include "view/names.h"
#include "view/view.h"

struct process_engine {
	pid_t pid;
	struct engine *engine;
};

void ckptfs_options_defer_base(struct ckptfs_options *options)
{
	options->defers_base = true;
}

int ckptfs_open(const char *path, const struct ckptfs_options *options, struct ckptfs **out,
		struct ckptfs_error *err)
{
	return ckptfs_open_files(&path, 1, options, out, err);
}

int ckptfs_open_files(const char *const *paths, size_t count, const struct ckptfs_options *options,
		      struct ckptfs **out, struct ckptfs_error *err)
{
	CLEANUP(ckptfs_closep) struct ckptfs *ckpt = calloc(1, sizeof(*ckpt));

	if (!ckpt)
		return error_no_memory(err);
	if (options)
		ckpt->settings = options->engine;
	TRY(format_open_files(paths, count, options, &ckpt->catalog, err));
	TRY(recipe_apply(ckpt->catalog, options, err));
	*out = TAKE(ckpt);
	return 0;
}

/* An engine inherited through fork is left alone: its threads are gone, perhaps holding locks. */
void ckptfs_close(struct ckptfs *ckpt)
{
	struct process_engine *current = ckpt ? ckpt->current : NULL;

	if (!ckpt)
		return;
	if (current && current->pid == getpid())
		engine_free(current->engine);
	free(current);
	catalog_free(ckpt->source);
	catalog_free(ckpt->catalog);
	free(ckpt);
}

int checkpoint_engine(struct ckptfs *ckpt, struct engine **out, struct ckptfs_error *err)
{
	struct process_engine *current = ckpt->current;

	if (!current || current->pid != getpid()) {
		AUTO_FREE struct process_engine *fresh = calloc(1, sizeof(*fresh));

		if (!fresh)
			return error_no_memory(err);
		fresh->pid = getpid();
		TRY(engine_new(&ckpt->settings, 0, &fresh->engine, err));
		if (atomic_compare_exchange_strong(&ckpt->current, &current, fresh))
			current = TAKE(fresh);
		else
			engine_free(fresh->engine);
	}
	*out = current->engine;
	return 0;
}

const char *ckptfs_format(const struct ckptfs *ckpt)
{
	return ckpt->catalog->format;
}

size_t ckptfs_tensor_count(const struct ckptfs *ckpt)
{
	return ckpt->catalog->tensors.count;
}

int64_t ckptfs_tensor_find(const struct ckptfs *ckpt, const char *name, size_t name_len)
{
	const struct tensor *tensor = catalog_tensor(ckpt->catalog, name, name_len);

	return tensor ? (int64_t)tensor->index : -ENOENT;
}

int checkpoint_tensor(const struct ckptfs *ckpt, size_t index, const struct tensor **out,
		      struct ckptfs_error *err)
{
	if (index == (size_t)-ENOENT)
		return error_set(err, ENOENT, "%s: ckptfs_tensor_find() did not find the tensor",
				 ckpt->catalog->path);
	if (index >= ckpt->catalog->tensors.count)
		return error_set(err, ENOENT, "%s: no tensor has the index %zu",
				 ckpt->catalog->path, index);
	*out = ckpt->catalog->tensors.items[index];
	return 0;
}

int ckptfs_tensor_info(const struct ckptfs *ckpt, size_t tensor, struct ckptfs_tensor_info *info)
{
	const struct tensor *found;

	TRY(checkpoint_tensor(ckpt, tensor, &found, NULL));
	*info = (struct ckptfs_tensor_info){
		.name = found->name,
		.name_len = found->name_len,
		.dtype = found->dtype,
		.ndim = found->ndim,
		.shape = found->shape,
		.nbytes = tensor_bytes(found),
		.chunk_count = found->chunks.count,
		.tied_to = found->tied_to->index,
	};
	return 0;
}

int ckptfs_tensor_chunk(const struct ckptfs *ckpt, size_t tensor, size_t chunk,
			const int64_t **start, const int64_t **size)
{
	const struct tensor *found;

	TRY(checkpoint_tensor(ckpt, tensor, &found, NULL));
	if (chunk >= found->chunks.count)
		return -ENOENT;
	*start = found->chunks.items[chunk].start;
	*size = found->chunks.items[chunk].size;
	return 0;
}

int ckptfs_tensor_open(struct ckptfs *ckpt, size_t tensor, int *fd, struct ckptfs_error *err)
{
	const struct catalog *catalog = ckpt->catalog;
	CLEANUP(buf_free) struct buf path = { 0 };
	struct ckptfs_ioc_version version = { 0 };
	const struct tensor *found;
	struct tensor shown; /* as the mount has it */
	AUTO_CLOSE int opened = -1;

	TRY(checkpoint_tensor(ckpt, tensor, &found, err));
	if (!catalog->mount_generation || found->dtype != found->stored || found->is_cut)
		return tensor_error(
			err, ENOTSUP, catalog->path, found,
			"only a mount has a file for it, and only with the mount's own dtype and recipe");
	shown = (struct tensor){ .name = found->stored_name,
				 .name_len = found->stored_name_len,
				 .index = found->stored_index };
	buf_printf(&path, "%s/tensors/%s", catalog->path, tensor_file_name(&shown).text);
	TRY(buf_check(&path, err));
	opened = file_open_path(path.data);
	if (opened < 0 || ioctl(opened, CKPTFS_IOC_VERSION, &version))
		return file_failed(&(struct file){ .path = path.data }, errno, err);
	if (version.generation != catalog->mount_generation)
		return file_failed(&(struct file){ .path = path.data }, ESTALE, err);
	*fd = opened;
	opened = -1;
	return 0;
}

size_t ckptfs_value_count(const struct ckptfs *ckpt)
{
	return ckpt->catalog->values.count;
}

const char *ckptfs_value_name(const struct ckptfs *ckpt, size_t value, size_t *name_len)
{
	if (value >= ckpt->catalog->values.count)
		return NULL;
	if (name_len)
		*name_len = ckpt->catalog->values.items[value]->name_len;
	return ckpt->catalog->values.items[value]->name;
}

int64_t ckptfs_value_find(const struct ckptfs *ckpt, const char *name, size_t name_len)
{
	const struct value *value = catalog_value(ckpt->catalog, name, name_len);

	return value ? (int64_t)value->index : -ENOENT;
}

int ckptfs_value_read(struct ckptfs *ckpt, size_t value, enum ckptfs_value_form form, char **data,
		      size_t *len, struct ckptfs_error *err)
{
	const struct catalog *catalog = ckpt->catalog;
	CLEANUP(buf_free) struct buf bytes = { 0 };
	CLEANUP(view_freep) struct view *view = NULL;
	const struct value *found;
	struct engine *engine;

	if (value >= catalog->values.count)
		return error_set(err, ENOENT, "%s: no value has the index %zu", catalog->path,
				 value);
	found = catalog->values.items[value];
	TRY(checkpoint_engine(ckpt, &engine, err));
	if (form == CKPTFS_VALUE_TEXT)
		TRY(view_value(engine, catalog, found, &view, err));
	else if (bytes_exist(&found->blob))
		TRY(view_bytes(catalog, &found->blob, &view, err));
	else
		return error_set(err, ENOENT, "%s: value '%s' has no bytes of its own",
				 catalog->path, found->name);
	TRY(view_read_all(view, engine, &bytes, err));
	*len = bytes.len;
	*data = TAKE(bytes.data);
	return 0;
}
