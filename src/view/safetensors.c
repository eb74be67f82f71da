/*
 * safetensors/: a Hugging Face model folder. A shard is the length of a JSON header, the header,
 * and its tensors without gaps. The format cannot share bytes, so a tied tensor appears in full
 * under each of its names, and no loader finds one missing.
 */
#include <stdio.h>

#include "format/model/config.h"
#include "format/model/names.h"
#include "format/safetensors/draft.h"
#include "parse/json.h"
#include "view/folder.h"
#include "view/segments.h"

#define SHARD_SIZE ((uint64_t)5000 * 1000 * 1000)
#define COMPILED "_orig_mod." /* what torch.compile adds to names */

struct entry {
	const struct tensor *tensor;
	const char *name;
	size_t len;
	size_t shard;
};

struct model {
	const struct catalog *catalog;
	const struct tensor_list *tensors;
	const char *stem; /* of the files' names */
	struct entry *entries;
	size_t count, shards;
	uint64_t size;
	struct table names;
	struct arena arena;
	struct buf weight_map, config;
	struct bytes metadata; /* a JSON object */
};

static void model_free(struct model *model)
{
	free(model->entries);
	table_free(&model->names);
	arena_free(&model->arena);
	buf_free(&model->weight_map);
	buf_free(&model->config);
}

/* A pack has no file names to go by. An adapter that shares a model's folder is an asset there. */
static bool is_packed_adapter(const struct catalog *catalog)
{
	for (const char *const *name = adapter_weights; *name; name++)
		if (catalog_asset(catalog, *name))
			return false;
	return !strcmp(catalog->format, "pack") && catalog_asset(catalog, ADAPTER_CONFIG_NAME);
}

/* PEFT and diffusers look for their weights under names of their own. */
static int choose_stem(struct model *model, struct ckptfs_error *err)
{
	static const char *const kept[] = { "adapter_model", "diffusion_pytorch_model" };
	const struct catalog *catalog = model->catalog;
	CLEANUP(buf_free) struct buf config = { 0 };

	for (size_t i = 0; i < catalog->tensors.count; i++) {
		const struct chunk *chunk = catalog->tensors.items[i]->chunks.items;

		for (size_t k = 0; chunk && k < COUNT_OF(kept); k++) {
			model->stem = kept[k];
			if (!strncmp(chunk->origin, kept[k], strlen(kept[k])))
				return 0;
		}
	}
	buf_add(&config, model->config.data ?: "", model->config.len);
	TRY(buf_check(&config, err));
	if (is_packed_adapter(catalog))
		model->stem = kept[0];
	else
		model->stem = config_take_string(&config, "_diffusers_version") ? kept[1] : "model";
	return 0;
}

static int name_entry(struct model *model, struct entry *entry, struct ckptfs_error *err)
{
	const struct tensor *tensor = entry->tensor;
	char *name = arena_alloc(&model->arena, tensor->name_len + 1);
	const struct entry *other;

	if (!name)
		return error_no_memory(err);
	for (size_t at = 0; at < tensor->name_len;) {
		if ((!at || tensor->name[at - 1] == '.') &&
		    !strncmp(tensor->name + at, COMPILED, strlen(COMPILED)))
			at += strlen(COMPILED);
		else
			name[entry->len++] = tensor->name[at++];
	}
	entry->name = name;
	TRY(safetensors_check(model->catalog->path, tensor, name, entry->len, err));
	other = table_get(&model->names, name, entry->len);
	if (other)
		return tensor_error(err, EINVAL, model->catalog->path, tensor,
				    "without '" COMPILED "' it has the same name as '%s'",
				    other->tensor->name);
	return table_put(&model->names, name, entry->len, entry) ? error_no_memory(err) : 0;
}

/* The most that an entry can take of a header. */
static uint64_t header_bound(const struct entry *entry)
{
	return 6 * entry->len + 20 * (size_t)entry->tensor->ndim + 128;
}

/* Shards follow the checkpoint's order. */
static int plan_shards(struct model *model, struct ckptfs_error *err)
{
	uint64_t size = 0, header = 0;

	model->shards = 1;
	for (size_t i = 0; i < model->count; i++) {
		const struct tensor *tensor = model->tensors->items[i];
		struct entry *entry = &model->entries[i];
		uint64_t bytes = tensor_bytes(tensor);

		entry->tensor = tensor;
		TRY(view_folder_check_tensor(model->catalog, tensor, err));
		TRY(name_entry(model, entry, err));
		if ((size && size + bytes > SHARD_SIZE) ||
		    (header && model->metadata.size + header + header_bound(entry) >
				       SAFETENSORS_HEADER_ROOM)) {
			model->shards++;
			size = header = 0;
		}
		entry->shard = model->shards;
		size += bytes;
		header += header_bound(entry);
		model->size += bytes;
	}
	return 0;
}

static int compare_entries(const void *left, const void *right)
{
	const struct entry *a = left, *b = right;

	return COMPARE(a->shard, b->shard) ?: safetensors_compare(a->tensor, b->tensor);
}

static int add_entry(struct model *model, const struct view_file *shard, const struct entry *entry,
		     struct ckptfs_error *err)
{
	const struct tensor *tensor = entry->tensor;
	struct view *view = shard->view;

	safetensors_add(&view->head, tensor, entry->name, entry->len,
			view->body_size - model->metadata.size - 1);
	TRY(view_add_box(view, tensor, NULL, NULL, err));
	buf_puts(&model->weight_map, model->weight_map.len ? ",\n    " : "\n    ");
	buf_add_json(&model->weight_map, entry->name, entry->len);
	buf_printf(&model->weight_map, ": \"%s\"", shard->name);
	return 0;
}

/* Takes the shard's entries from `*next` on. */
static int add_shard(struct model *model, size_t number, size_t *next, struct view_folder *folder,
		     struct ckptfs_error *err)
{
	char name[NAME_MAX];
	struct view_file *shard;

	if (model->shards > 1)
		snprintf(name, sizeof(name), "%s-%05zu-of-%05zu.safetensors", model->stem, number,
			 model->shards);
	else
		snprintf(name, sizeof(name), "%s.safetensors", model->stem);
	TRY(view_folder_add(folder, name, &shard, err));
	shard->view = view_new(model->catalog, 0);
	if (!shard->view)
		return error_no_memory(err);
	safetensors_begin(&shard->view->head);
	/* The metadata may lie in a file, so it ends the header and begins the view's body. */
	TRY(view_add_bytes(shard->view, &model->metadata, err));
	TRY(view_add_bytes(shard->view, &(struct bytes){ .literal = "}", .size = 1 }, err));
	for (; *next < model->count && model->entries[*next].shard == number; ++*next)
		TRY(add_entry(model, shard, &model->entries[*next], err));
	return safetensors_end(&shard->view->head, model->metadata.size, err);
}

static int add_index(const struct model *model, struct view_folder *folder,
		     struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };
	struct view_file *index;
	char name[NAME_MAX];

	TRY(buf_check(&model->weight_map, err));
	buf_printf(&text, "{\n  \"metadata\": {\"total_size\": %" PRIu64 "},\n  \"weight_map\": {",
		   model->size);
	buf_add(&text, model->weight_map.data, model->weight_map.len);
	buf_puts(&text, "\n  }\n}\n");
	snprintf(name, sizeof(name), "%s.safetensors.index.json", model->stem);
	TRY(view_folder_add(folder, name, &index, err));
	return view_text(&text, &index->view, err);
}

/* Whether it is the metadata, or could be taken for a shard or the index. */
static bool is_in_the_way(const struct model *model, const char *name)
{
	const char *suffix = strstr(name, ".safetensors");

	return !strcmp(name, METADATA_ASSET) ||
	       (suffix && !memchr(name, '/', (size_t)(suffix - name)) &&
		!strncmp(name, model->stem, strlen(model->stem)));
}

static int add_assets(struct model *model, struct view_folder *folder, struct ckptfs_error *err)
{
	const struct catalog *catalog = model->catalog;

	for (size_t i = 0; i < catalog->assets.count; i++) {
		const struct asset *asset = catalog->assets.items[i];
		struct view_file *file;

		if (is_in_the_way(model, asset->name))
			continue;
		TRY(view_folder_add_asset(folder, catalog, asset, &file, err));
		TRY(model->config.len && !strcmp(asset->name, CONFIG_NAME) ?
			    view_text(&model->config, &file->view, err) :
			    view_bytes(catalog, &asset->bytes, &file->view, err));
	}
	return 0;
}

int view_safetensors(const struct catalog *catalog, const struct tensor_list *tensors,
		     struct view_folder *folder, struct ckptfs_error *err)
{
	CLEANUP(view_folder_free) struct view_folder made = { 0 };
	const struct asset *metadata = catalog_asset(catalog, METADATA_ASSET);
	const struct asset *config = catalog_asset(catalog, CONFIG_NAME);
	CLEANUP(model_free)
	struct model model = {
		.catalog = catalog,
		.entries = calloc(tensors->count + 1, sizeof(struct entry)),
		.count = tensors->count,
		.tensors = tensors,
		.metadata = metadata ? metadata->bytes :
				       (struct bytes){ .literal = USUAL_METADATA,
						       .size = strlen(USUAL_METADATA) },
	};

	if (!model.entries)
		return error_no_memory(err);
	if (config && config->bytes.size <= MAX_JSON_SIZE)
		TRY(config_for_usual_weights(config, &model.config, err));
	TRY(choose_stem(&model, err));
	TRY(plan_shards(&model, err));
	qsort(model.entries, model.count, sizeof(*model.entries), compare_entries);
	for (size_t number = 1, next = 0; number <= model.shards; number++)
		TRY(add_shard(&model, number, &next, &made, err));
	TRY(add_index(&model, &made, err));
	TRY(add_assets(&model, &made, err));
	*folder = made;
	made = (struct view_folder){ 0 };
	return 0;
}
