#include "view/fold.h"

/* Where a name's first few numbers are. */
struct numbers {
	size_t count, begin[FOLD_NUMBERS], end[FOLD_NUMBERS];
	uint32_t value[FOLD_NUMBERS];
};

static struct numbers find_numbers(const char *name, size_t len)
{
	struct numbers found = { 0 };

	for (size_t begin = 0, end; begin < len && found.count < FOLD_NUMBERS; begin = end + 1) {
		bool digits = true;
		uint32_t value = 0;

		for (end = begin; end < len && name[end] != '.'; end++) {
			digits &= name[end] >= '0' && name[end] <= '9';
			value = value * 10 + (uint32_t)(name[end] - '0');
		}
		if (!digits || end == begin || end - begin > 9 ||
		    (name[begin] == '0' && end - begin > 1))
			continue;
		found.begin[found.count] = begin;
		found.end[found.count] = end;
		found.value[found.count++] = value;
	}
	return found;
}

static struct fold_group *new_group(struct fold *fold, const char *name, size_t len)
{
	struct fold_group *group = arena_alloc(&fold->arena, sizeof(*group)), **listed;
	void *key = arena_copy(&fold->arena, fold->key.data, fold->key.len);

	if (!group || !key || table_put(&fold->keys, key, fold->key.len, group))
		return NULL;
	*group = (struct fold_group){
		.index = fold->groups.count, .first = fold->added, .name = name, .name_len = len
	};
	memset(group->low, 0xff, sizeof(group->low));
	listed = ARRAY_PUSH(&fold->groups);
	if (listed)
		*listed = group;
	return listed ? group : NULL;
}

struct fold_group *fold_add(struct fold *fold, const char *name, size_t len, const void *kind,
			    size_t kind_len)
{
	struct numbers numbers = find_numbers(name, len);
	struct fold_group *group;
	size_t at = 0;

	fold->key.len = 0;
	buf_add(&fold->key, &kind_len, sizeof(kind_len));
	buf_add(&fold->key, kind, kind_len);
	for (size_t i = 0; i < numbers.count; at = numbers.end[i++]) {
		buf_add(&fold->key, name + at, numbers.begin[i] - at);
		buf_puts(&fold->key, "0");
	}
	buf_add(&fold->key, name + at, len - at);
	if (fold->key.failed)
		return NULL;
	group = table_get(&fold->keys, fold->key.data, fold->key.len);
	if (!group)
		group = new_group(fold, name, len);
	if (!group)
		return NULL;
	for (size_t i = 0; i < FOLD_NUMBERS; i++) {
		group->low[i] = MIN(group->low[i], numbers.value[i]);
		group->high[i] = MAX(group->high[i], numbers.value[i]);
	}
	group->count++;
	fold->added++;
	return group;
}

void fold_name(const struct fold_group *group, struct buf *out)
{
	struct numbers numbers = find_numbers(group->name, group->name_len);
	double combinations = 1;
	size_t at = 0;

	for (size_t i = 0; i < numbers.count; i++)
		combinations *= group->high[i] - group->low[i] + 1;
	for (size_t i = 0; i < numbers.count; at = numbers.end[i++]) {
		buf_add(out, group->name + at, numbers.begin[i] - at);
		if (group->low[i] == group->high[i])
			buf_printf(out, "%" PRIu32, group->low[i]);
		else if (combinations > (double)group->count)
			buf_puts(out, "*");
		else
			buf_printf(out, "{%" PRIu32 "..%" PRIu32 "}", group->low[i],
				   group->high[i]);
	}
	buf_add(out, group->name + at, group->name_len - at);
}

void fold_free(struct fold *fold)
{
	free(fold->groups.items);
	table_free(&fold->keys);
	arena_free(&fold->arena);
	buf_free(&fold->key);
}
