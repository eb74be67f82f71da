#include "fs/directory.h"

#include <stdio.h>

#include "analyze/stats.h"

#define ERROR_NAME "ERROR"
#define NPY_SUFFIX ".npy"

static const struct {
	const char *name;
	enum kind kind;
} top[] = {
	{ "summary", KIND_SUMMARY },   { "manifest.json", KIND_MANIFEST },
	{ "tensors", KIND_TENSORS },   { "chunks", KIND_CHUNKS },
	{ "values", KIND_VALUES },     { "blobs", KIND_BLOBS },
	{ "npy", KIND_NPYS },	       { "stats", KIND_STATS },
	{ "safetensors", KIND_MODEL }, { VIEW_DATA_NAME, KIND_DATA },
	{ ERROR_NAME, KIND_ERROR },
};

#define TOP_LISTED (COUNT_OF(top) - 2)

bool directory_reserves(const char *name, size_t len)
{
	for (size_t i = 0; i < COUNT_OF(top); i++)
		if (strlen(top[i].name) == len && !memcmp(top[i].name, name, len))
			return true;
	return false;
}

/* A checkpoint that safetensors cannot express gets an ERROR file in that folder. */
static int make_model(struct snapshot *snapshot, struct ckptfs_error *err)
{
	LOCKED(&snapshot->lock);
	struct view_folder model = { 0 };
	struct ckptfs_error why;

	if (snapshot->model_tried)
		return 0;
	if (view_safetensors(snapshot->catalog, &snapshot->weights, &model, &why) == 0) {
		snapshot->model = model;
	} else {
		view_folder_free(&model);
		if (why.code == ENOMEM)
			return error_no_memory(err);
		snapshot->model_error = why;
	}
	snapshot->model_tried = true;
	return 0;
}

static int found(struct entry *out, enum kind kind, size_t index)
{
	*out = (struct entry){ kind, index };
	return 0;
}

static int find_top(const struct snapshot *snapshot, const char *name, struct entry *out)
{
	for (size_t i = 0; i < COUNT_OF(top); i++)
		if (!strcmp(top[i].name, name) && (top[i].kind == KIND_ERROR) == !snapshot->catalog)
			return found(out, top[i].kind, 0);
	return -ENOENT;
}

static int find_tensor(const struct catalog *catalog, const char *name, enum kind kind,
		       struct entry *out)
{
	const struct tensor *tensor = tensor_by_file_name(catalog, name);

	return tensor ? found(out, kind, tensor->index) : -ENOENT;
}

static int find_npy(const struct catalog *catalog, const char *name, struct entry *out)
{
	const char *suffix = strrchr(name, '.');
	struct entry_name stem;

	if (!suffix || strcmp(suffix, NPY_SUFFIX) != 0 || suffix - name > NAME_MAX)
		return -ENOENT;
	snprintf(stem.text, sizeof(stem.text), "%.*s", (int)(suffix - name), name);
	return find_tensor(catalog, stem.text, KIND_NPY, out);
}

static int find_value(const struct catalog *catalog, const char *name, enum kind kind,
		      struct entry *out)
{
	const struct value *value = value_by_file_name(catalog, name);

	if (!value || (kind == KIND_BLOB && !bytes_exist(&value->blob)))
		return -ENOENT;
	return found(out, kind, value->index);
}

/* `folder` is the index of a KIND_MODEL. */
static int find_model_file(const struct snapshot *snapshot, size_t folder, const char *name,
			   struct entry *out)
{
	if (snapshot->model_error.code && !strcmp(name, ERROR_NAME))
		return found(out, KIND_MODEL_ERROR, 0);
	for (size_t i = 0; i < snapshot->model.files.count; i++) {
		const struct view_file *file = &snapshot->model.files.items[i];

		if (file->parent == folder && !strcmp(basename(file->name), name))
			return file->view ? found(out, KIND_MODEL_FILE, i) :
					    found(out, KIND_MODEL, i + 1);
	}
	return -ENOENT;
}

/* What lies in another folder gets an empty name, which directory_find() turns down. */
static const char *model_file_name(const struct view_file *file, size_t folder)
{
	return file->parent == folder ? basename(file->name) : "";
}

int directory_find(struct snapshot *snapshot, struct entry folder, const char *name,
		   struct entry *out, struct ckptfs_error *err)
{
	const struct catalog *catalog = snapshot->catalog;
	struct box box;

	switch (folder.kind) {
	case KIND_PLACE:
		return find_top(snapshot, name, out);
	case KIND_TENSORS:
		return find_tensor(catalog, name, KIND_TENSOR, out);
	case KIND_CHUNKS:
		return find_tensor(catalog, name, KIND_BOXES, out);
	case KIND_STATS:
		return find_tensor(catalog, name, KIND_STAT, out);
	case KIND_NPYS:
		return find_npy(catalog, name, out);
	case KIND_VALUES:
		return find_value(catalog, name, KIND_VALUE, out);
	case KIND_BLOBS:
		return find_value(catalog, name, KIND_BLOB, out);
	case KIND_MODEL:
		TRY(make_model(snapshot, err));
		return find_model_file(snapshot, folder.index, name, out);
	case KIND_BOXES:
		found(out, KIND_BOX, folder.index);
		return directory_box(snapshot, *out, name, &box, NULL) < 0 ? -ENOENT : 0;
	default:
		return -ENOENT;
	}
}

static int named(struct entry_name *name, const char *text, const char *suffix)
{
	return snprintf(name->text, sizeof(name->text), "%s%s", text, suffix) >= 0;
}

static int name_chunk(const struct tensor *tensor, size_t position, struct entry_name *name,
		      struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	if (position >= tensor->chunks.count)
		return 0;
	box_format(&text, tensor->ndim, tensor->chunks.items[position].start,
		   tensor->chunks.items[position].size);
	TRY(buf_check(&text, err));
	return named(name, text.data, "");
}

int directory_name(struct snapshot *snapshot, struct entry folder, size_t position,
		   struct entry_name *name, struct ckptfs_error *err)
{
	const struct catalog *catalog = snapshot->catalog;

	if (!catalog)
		return !position && named(name, ERROR_NAME, "");
	switch (folder.kind) {
	case KIND_PLACE:
		return position < TOP_LISTED && named(name, top[position].name, "");
	case KIND_VALUES:
	case KIND_BLOBS:
		return position < catalog->values.count &&
		       named(name, value_file_name(catalog->values.items[position]).text, "");
	case KIND_BOXES:
		return name_chunk(catalog->tensors.items[folder.index], position, name, err);
	case KIND_MODEL:
		TRY(make_model(snapshot, err));
		if (snapshot->model_error.code)
			return !position && named(name, ERROR_NAME, "");
		return position < snapshot->model.files.count &&
		       named(name,
			     model_file_name(&snapshot->model.files.items[position], folder.index),
			     "");
	default:
		return position < catalog->tensors.count &&
		       named(name, tensor_file_name(catalog->tensors.items[position]).text,
			     folder.kind == KIND_NPYS ? NPY_SUFFIX : "");
	}
}

int directory_box(const struct snapshot *snapshot, struct entry file, const char *name,
		  struct box *box, struct ckptfs_error *err)
{
	const struct tensor *tensor = snapshot->catalog->tensors.items[file.index];

	return box_parse(box, file.kind == KIND_BOX ? name : ":", tensor->ndim, tensor->shape, err);
}

static int share(struct snapshot *snapshot, struct view **kept,
		 int (*make)(const struct catalog *, struct view **, struct ckptfs_error *),
		 struct content *out, struct ckptfs_error *err)
{
	LOCKED(&snapshot->lock);

	if (!*kept)
		TRY(make(snapshot->catalog, kept, err));
	out->view = *kept;
	return 0;
}

static int share_summary(struct snapshot *snapshot, struct engine *engine, struct content *out,
			 struct ckptfs_error *err)
{
	LOCKED(&snapshot->lock);

	if (!snapshot->summary)
		TRY(view_summary(engine, snapshot->catalog, &snapshot->summary, err));
	out->view = snapshot->summary;
	return 0;
}

static int view_error(const struct ckptfs_error *error, struct view **out, struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	buf_printf(&text, "%s\n", error->message);
	return view_text(&text, out, err);
}

int directory_stats(const struct snapshot *snapshot, struct engine *engine, struct entry file,
		    struct progress *progress, struct view **out, struct ckptfs_error *err)
{
	const struct catalog *catalog = snapshot->catalog;
	CLEANUP(buf_free) struct buf text = { 0 };

	TRY(stats_text(engine, catalog, catalog->tensors.items[file.index], progress, &text, err));
	return view_text(&text, out, err);
}

static int make_view(struct snapshot *snapshot, struct engine *engine, struct entry file,
		     const char *name, struct view **out, struct ckptfs_error *err)
{
	const struct catalog *catalog = snapshot->catalog;
	struct box box;

	switch (file.kind) {
	case KIND_ERROR:
		return view_error(&snapshot->error, out, err);
	case KIND_MODEL_ERROR:
		return view_error(&snapshot->model_error, out, err);
	case KIND_VALUE:
		return view_value(engine, catalog, catalog->values.items[file.index], out, err);
	case KIND_BLOB:
		return view_bytes(catalog, &catalog->values.items[file.index]->blob, out, err);
	case KIND_NPY:
		return view_npy(catalog, catalog->tensors.items[file.index], out, err);
	case KIND_BOX:
		TRY(directory_box(snapshot, file, name, &box, err));
		return view_box(catalog, catalog->tensors.items[file.index], &box, out, err);
	default:
		return view_box(catalog, catalog->tensors.items[file.index], NULL, out, err);
	}
}

int directory_content(struct snapshot *snapshot, struct engine *engine, struct entry file,
		      const char *name, struct content *out, struct ckptfs_error *err)
{
	/* The snapshot may have been closed and opened again since the name was looked up. */
	if (file.kind == KIND_MODEL_FILE || file.kind == KIND_MODEL_ERROR) {
		TRY(make_model(snapshot, err));
		if (file.kind == KIND_MODEL_FILE ? file.index >= snapshot->model.files.count :
						   !snapshot->model_error.code)
			return -ENOENT;
	}
	switch (file.kind) {
	case KIND_SUMMARY:
		return share_summary(snapshot, engine, out, err);
	case KIND_MANIFEST:
		return share(snapshot, &snapshot->manifest, view_manifest, out, err);
	case KIND_DATA:
		return share(snapshot, &snapshot->data, view_data, out, err);
	case KIND_MODEL_FILE:
		out->view = snapshot->model.files.items[file.index].view;
		return 0;
	default:
		TRY(make_view(snapshot, engine, file, name, &out->owned, err));
		out->view = out->owned;
		return 0;
	}
}

void content_free(struct content *content)
{
	view_freep(&content->owned);
}
