#include "analyze/steps.h"

#include "format/format.h"

#define DIGITS "0123456789"

void steps_free(struct steps *steps)
{
	for (size_t i = 0; i < steps->count; i++)
		free(steps->items[i].path);
	free(steps->items);
}

static int note_path(void *steps, const char *path, struct ckptfs_error *err)
{
	struct run_item *item = ARRAY_PUSH((struct steps *)steps);

	return item && (item->path = strdup(path)) ? 0 : error_no_memory(err);
}

/* Puts a final model, and then the files beside it, after the folders of steps. */
static int order_final(const void *left, const void *right, void *root)
{
	const struct run_item *items[] = { left, right };
	int turns[2];

	for (int i = 0; i < 2; i++)
		turns[i] = items[i]->is_part ? 2 : !strcmp(items[i]->path, root);
	return COMPARE(turns[0], turns[1]) ?: COMPARE(items[0]->order, items[1]->order);
}

/* A checkpoint's folder is a run too if steps have folders in it, but not for an optimizer.pt. */
static int take_root(const char *root, struct steps *steps, struct ckptfs_error *err)
{
	AUTO_FREE char *absolute = NULL;
	bool is_step;

	TRY(path_absolute(root, &absolute, err));
	is_step = glob_matches("checkpoint-[0-9]*", basename(absolute));
	for (size_t i = 1; i < steps->count; i++) {
		struct run_item *item = &steps->items[i];
		const char *inside = item->path + strlen(root);

		item->order = i;
		item->is_part = is_step || !(strchr(inside + (*inside == '/'), '/') ||
					     path_is_folder(item->path));
		steps->is_run |= !item->is_part;
	}
	qsort_r(steps->items, steps->count, sizeof(*steps->items), order_final, (void *)root);
	return 0;
}

int steps_find(const char *path, struct steps *steps, struct ckptfs_error *err)
{
	TRY(format_walk(path, note_path, steps, err));
	if (steps->count && !strcmp(steps->items[0].path, path))
		TRY(take_root(path, steps, err));
	else
		steps->is_run = steps->count;
	for (size_t i = 1, step = 0; i < steps->count; i++) {
		steps->items[i].is_part |=
			path_below(steps->items[i].path, steps->items[step].path) != NULL;
		step = steps->items[i].is_part ? step : i;
	}
	return 0;
}

static bool differ_only_in_numbers(const char *a, const char *b)
{
	for (;; a++, b++) {
		a += strspn(a, DIGITS);
		b += strspn(b, DIGITS);
		if (*a != *b || !*a)
			return *a == *b;
	}
}

const char *steps_before(const struct steps *steps, size_t index)
{
	const char *last = NULL;

	for (size_t i = index; i--;) {
		const struct run_item *item = &steps->items[i];

		if (item->is_part)
			continue;
		if (differ_only_in_numbers(item->path, steps->items[index].path))
			return item->path;
		last = last ?: item->path;
	}
	return last;
}
