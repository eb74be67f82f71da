#include "recipe/weights.h"

#include <stdio.h>

#include "catalog/derive.h"
#include "recipe/ties.h"

#define NAMES_IN_MESSAGE 4
#define NAME_SIZE 256

/* A tensor of the trainer's, and how many of its values have found their place. */
struct stock {
	const struct tensor *tensor;
	uint64_t used;
};

struct job {
	struct catalog *catalog;
	const struct trainer *trainer;
	struct model_config config;
	/* Takes each weight that the config's model has. */
	int (*take)(struct job *job, const struct weight *weight, unsigned features);
	bool interleaves, may_lack;
	struct stock *stocks;
	size_t stock_count;
	struct table by_name;
	int64_t layer, expert;
	const struct tensor *embedding; /* the stored one, once it has been passed */
	struct tensor_list made;
	struct ckptfs_error *err;
};

static void job_free(struct job *job)
{
	free(job->stocks);
	table_free(&job->by_name);
	free(job->made.items);
}

/* A weight's place, as this checkpoint has it. */
struct found {
	const struct place *place;
	struct stock *stock;
	int fixed; /* leading dimensions */
	int64_t indexes[CKPTFS_MAX_DIMS], shape[CKPTFS_MAX_DIMS];
};

static void fix_dimension(struct found *found, int64_t index, int64_t extent)
{
	found->indexes[found->fixed] = index;
	found->shape[found->fixed++] = extent;
}

enum { STACKS_LAYERS = 1, STACKS_EXPERTS = 2, STACKINGS = 4 };

/* Puts the numbers into a name. Those that are `stacked` become dimensions of `found` instead. */
static void spell(const struct job *job, const char *pattern, unsigned stacked, char *name,
		  struct found *found)
{
	for (; *pattern; pattern++) {
		bool is_layer = *pattern == '#';
		int64_t number = is_layer ? job->layer : job->expert;

		if (!is_layer && *pattern != '%') {
			*name++ = *pattern;
		} else if (stacked & (is_layer ? STACKS_LAYERS : STACKS_EXPERTS)) {
			fix_dimension(found, number,
				      job->config.sizes[is_layer ? SIZE_LAYERS : SIZE_EXPERTS]);
			pattern++;
		} else {
			name += sprintf(name, "%" PRId64, number);
		}
	}
	*name = '\0';
}

static bool find(const struct job *job, const struct weight *weight, struct found *found)
{
	char name[NAME_SIZE];

	for (const struct place *place = job->trainer->places; place->weight; place++) {
		if (strcmp(place->weight, weight->name) != 0)
			continue;
		for (unsigned stacked = 0; stacked < STACKINGS; stacked++) {
			*found = (struct found){ .place = place };
			spell(job, place->stored, stacked, name, found);
			found->stock = table_get(&job->by_name, name, strlen(name));
			if (found->stock)
				return true;
		}
	}
	return false;
}

/* A weight's rows are `groups` runs of `length`, a `period` apart, from `first` of `total`. */
struct runs {
	int64_t first, length, period, groups, total;
};

static struct runs runs_of(const int64_t *sizes, enum cut cut, int64_t rows)
{
	int64_t head = sizes[SIZE_HEAD], groups = sizes[SIZE_GROUPS];
	int64_t queries = sizes[SIZE_QUERIES] / groups, period = queries + 2 * head;

	switch (cut) {
	case CUT_FIRST_HALF:
	case CUT_SECOND_HALF:
		return (struct runs){ cut == CUT_FIRST_HALF ? 0 : rows, rows, 0, 1, 2 * rows };
	case CUT_QUERIES:
		return (struct runs){ 0, queries, period, groups, groups * period };
	case CUT_KEYS:
		return (struct runs){ queries, head, period, groups, groups * period };
	case CUT_VALUES:
		return (struct runs){ queries + head, head, period, groups, groups * period };
	default:
		return (struct runs){ 0, rows, 0, 1, rows };
	}
}

static void add_shape(struct buf *out, int ndim, const int64_t *shape)
{
	for (int d = 0; d < ndim; d++)
		buf_printf(out, "%s%" PRId64, d ? ", " : "", shape[d]);
}

static int check_source(const struct tensor *source, int ndim, const int64_t *shape,
			struct ckptfs_error *err)
{
	CLEANUP(buf_free) struct buf text = { 0 };

	if (dtypes[source->stored].cell_values != 1)
		return error_set(err, ENOTSUP, "'%s' is of %s", source->name,
				 dtypes[source->stored].name);
	if (source->ndim == ndim && !memcmp(source->shape, shape, (size_t)ndim * sizeof(*shape)))
		return 0;
	buf_printf(&text, "'%s' has the shape [", source->name);
	add_shape(&text, source->ndim, source->shape);
	buf_puts(&text, "], but config.json makes it [");
	add_shape(&text, ndim, shape);
	TRY(buf_check(&text, err));
	return error_set(err, ENOTSUP, "%s]", text.data);
}

/* With `reorders`, each head's even rows come first, and then its odd rows. */
static int add_runs(struct job *job, const struct found *found, const struct runs *runs,
		    bool reorders, struct tensor *tensor)
{
	int64_t span = reorders ? job->config.sizes[SIZE_HEAD] : runs->length, step = 1 + reorders;
	struct excerpt excerpt = { .source = found->stock->tensor,
				   .step = step,
				   .count = span / step };

	memcpy(excerpt.indexes, found->indexes, sizeof(excerpt.indexes));
	for (int64_t group = 0; group < runs->groups; group++) {
		for (int64_t at = 0; at < runs->length; at += span) {
			for (int64_t odd = 0; odd < step; odd++, excerpt.to += excerpt.count) {
				excerpt.first = runs->first + group * runs->period + at + odd;
				TRY(tensor_add_excerpt(job->catalog, tensor, &excerpt, job->err));
			}
		}
	}
	return tensor_seal(job->catalog, tensor, job->err);
}

static int make_weight(struct job *job, const struct weight *weight, struct found *found,
		       const char *name, struct tensor **out)
{
	const struct tensor *source = found->stock->tensor;
	const int64_t *sizes = job->config.sizes;
	int64_t shape[] = { sizes[weight->rows], sizes[weight->columns] };
	int ndim = weight->columns ? 2 : 1;
	enum cut cut = found->place->cut;
	struct runs runs = runs_of(sizes, cut, shape[0]);
	bool reorders = weight->is_rotary && job->interleaves;

	if (cut == CUT_FIRST_PLANE || cut == CUT_SECOND_PLANE)
		fix_dimension(found, cut == CUT_SECOND_PLANE, 2);
	if (cut == CUT_PADDED && source->ndim == ndim)
		runs.total = MAX(runs.total, source->shape[0]);
	found->shape[found->fixed] = runs.total;
	found->shape[found->fixed + 1] = shape[1];
	TRY(check_source(source, found->fixed + ndim, found->shape, job->err));
	found->stock->used += box_volume(ndim, cut == CUT_PADDED ? source->shape : shape);
	if (!found->fixed && runs.total == shape[0] && !reorders)
		return catalog_alias_tensor(job->catalog, name, strlen(name), source, out,
					    job->err);
	TRY(catalog_derive_tensor(job->catalog, name, source, ndim, shape, out, job->err));
	return add_runs(job, found, &runs, reorders, *out);
}

/* An engine that believed the config would drop the trained head. */
static int check_tie(struct job *job, const struct weight *weight, const struct tensor *stored)
{
	int differs;

	if (!strcmp(weight->name, EMBEDDING))
		job->embedding = stored;
	if (!job->embedding || !(weight->features & HAS_OWN_HEAD & ~job->config.features))
		return 0;
	TRY(differs = matrices_differ(job->catalog, job->embedding, stored, job->err));
	return differs ?
		       error_set(job->err, ENOTSUP,
				 "'%s' differs from '%s', but config.json has tie_word_embeddings",
				 stored->name, job->embedding->name) :
		       0;
}

static int add_weight(struct job *job, const struct weight *weight, unsigned features)
{
	bool is_tied = weight->features & HAS_OWN_HEAD & ~features;
	char name[NAME_SIZE];
	struct tensor **made;
	struct found found;

	if (weight->features & ~features && !(is_tied && job->trainer->repeats_tied_head))
		return 0;
	spell(job, weight->name, 0, name, NULL);
	if (!find(job, weight, &found))
		return is_tied ? 0 : error_set(job->err, ENOTSUP, "nothing in it makes '%s'", name);
	made = ARRAY_PUSH(&job->made);
	TRY(made ? make_weight(job, weight, &found, name, made) : error_no_memory(job->err));
	return check_tie(job, weight, found.stock->tensor);
}

/* In the order of the layers, so that a model's shards hold whole layers. */
static int add_layer(struct job *job, const struct weight *weights)
{
	bool has_experts = job->config.has_experts[job->layer];
	unsigned features = job->config.features | (has_experts ? HAS_EXPERTS : HAS_DENSE_MLP);

	for (const struct weight *weight = weights; weight->name; weight++) {
		int64_t count = strchr(weight->name, '%') ? job->config.sizes[SIZE_EXPERTS] : 1;

		for (job->expert = 0; strchr(weight->name, '#') && job->expert < count;
		     job->expert++)
			TRY(job->take(job, weight, features));
	}
	return 0;
}

static int add_weights(struct job *job)
{
	for (const struct weight *weight = job->config.architecture->weights; weight->name;
	     weight++) {
		if (!strchr(weight->name, '#'))
			TRY(job->take(job, weight, job->config.features));
		else
			for (; job->layer < job->config.sizes[SIZE_LAYERS]; job->layer++)
				TRY(add_layer(job, weight));
	}
	return 0;
}

static bool is_of_model(const struct trainer *trainer, const struct tensor *tensor)
{
	for (const char *const *glob = trainer->others; *glob; glob++)
		if (glob_matches(*glob, tensor->name))
			return false;
	return true;
}

static int take_stock(struct job *job, const struct tensor_list *tensors)
{
	job->stocks = calloc(tensors->count + 1, sizeof(*job->stocks));
	if (!job->stocks)
		return error_no_memory(job->err);
	for (size_t i = 0; i < tensors->count; i++) {
		const struct tensor *tensor = tensors->items[i];
		struct stock *stock = &job->stocks[job->stock_count];

		if (!is_of_model(job->trainer, tensor))
			continue;
		stock->tensor = tensor;
		job->stock_count++;
		if (table_put(&job->by_name, tensor->name, tensor->name_len, stock))
			return error_no_memory(job->err);
	}
	return 0;
}

/* Adds to the cause of a refusal, if `rc` is one, or else makes one of what is left over. */
static int name_left_over(const struct job *job, int rc)
{
	CLEANUP(buf_free) struct buf text = { 0 };
	size_t count = 0;

	if (rc < 0 && job->err)
		buf_printf(&text, "%s; ", job->err->message);
	for (size_t i = 0; i < job->stock_count; i++) {
		const struct tensor *tensor = job->stocks[i].tensor;

		if (job->stocks[i].used != box_volume(tensor->ndim, tensor->shape) &&
		    count++ < NAMES_IN_MESSAGE)
			buf_printf(&text, "%s'%s'", count > 1 ? ", " : "left over are ",
				   tensor->name);
	}
	if (count > NAMES_IN_MESSAGE)
		buf_printf(&text, " and %zu more", count - NAMES_IN_MESSAGE);
	TRY(buf_check(&text, job->err));
	return count ? error_set(job->err, ENOTSUP, "%s", text.data) : rc;
}

bool trainer_wrote(const struct trainer *trainer, const struct tensor_list *tensors)
{
	for (size_t s = 0; s < COUNT_OF(trainer->signs); s++) {
		const char *glob = trainer->signs[s];
		size_t i = 0;

		while (i < tensors->count && (tensors->items[i]->name[0] != glob[0] ||
					      !glob_matches(glob, tensors->items[i]->name)))
			i++;
		if (i == tensors->count)
			return false;
	}
	return true;
}

int weights_derive(struct catalog *catalog, const struct trainer *trainer,
		   struct tensor_list *tensors, struct ckptfs_error *err)
{
	CLEANUP(job_free)
	struct job job = { .catalog = catalog, .trainer = trainer, .take = add_weight, .err = err };
	int rc;

	TRY(take_stock(&job, tensors));
	rc = model_config_read(catalog, &job.config, err);
	if (rc == -ENOTSUP)
		return name_left_over(&job, rc);
	TRY(rc);
	TRY(rc = trainer->interleaves(trainer_settings(trainer, catalog), &job.config, err));
	job.interleaves = rc;
	TRY(add_weights(&job));
	TRY(name_left_over(&job, 0));
	free(tensors->items);
	*tensors = job.made;
	job.made.items = NULL;
	return 0;
}

/* A base model has its names without "model.", and torch.compile's prefix counts for nothing. */
static const char *plain_name(const char *name)
{
	static const char *const prefixes[] = { "_orig_mod.", "model." };

	for (size_t i = 0; i < COUNT_OF(prefixes); i++)
		name += strncmp(name, prefixes[i], strlen(prefixes[i])) ? 0 : strlen(prefixes[i]);
	return name;
}

static const struct tensor *find_plain(const struct job *job, const struct weight *weight,
				       char *name)
{
	spell(job, weight->name, 0, name, NULL);
	return table_get(&job->by_name, plain_name(name), strlen(plain_name(name)));
}

/* transformers may keep a layer's experts in one tensor, and a model may have another head. */
static int check_weight(struct job *job, const struct weight *weight, unsigned features)
{
	const int64_t *sizes = job->config.sizes;
	char name[NAME_SIZE];
	const struct tensor *tensor = find_plain(job, weight, name);

	if (tensor)
		return check_source(tensor, weight->columns ? 2 : 1, (int64_t[]){ sizes[weight->rows], sizes[weight->columns] }, job->err) ?:
			       check_tie(job, weight, tensor);
	if (job->may_lack || weight->features & ~features || strchr(weight->name, '%') ||
	    (weight->features & HAS_OWN_HEAD && !job->config.needs_head))
		return 0;
	return error_set(job->err, ENOTSUP, "nothing in it makes '%s'", name);
}

int weights_check(struct catalog *catalog, const struct tensor_list *tensors, bool may_lack,
		  struct ckptfs_error *err)
{
	CLEANUP(job_free)
	struct job job = { catalog, .take = check_weight, .may_lack = may_lack, .err = err };
	int rc = model_config_read(catalog, &job.config, err);
	char name[NAME_SIZE];

	if (rc < 0 || job.config.is_quantized)
		return rc == -ENOTSUP ? 0 : rc;
	for (size_t i = 0; i < tensors->count; i++) {
		const char *plain = plain_name(tensors->items[i]->name);

		if (table_put(&job.by_name, plain, strlen(plain), tensors->items[i]) == -ENOMEM)
			return error_no_memory(err);
	}
	TRY(add_weights(&job));
	/* The job stands at the layer after the config's last. */
	for (const struct weight *it = job.config.architecture->weights; it->name; it++)
		if (strchr(it->name, '#') && find_plain(&job, it, name))
			return error_set(err, ENOTSUP, "'%s' is left over", name);
	return 0;
}
