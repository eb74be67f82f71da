#include "analyze/series.h"

#include <regex.h>

#include "format/folder.h"

#define NUMBER "([0-9]{1,9})"
#define WEIGHTS "([^0-9].*)?\\.(safetensors|bin|pt|pth|ckpt|pkl|pack)"

/*
 * Steps are numbered too, and may have any gaps, so a set is known by its names. In each pattern,
 * group 2 is the file's number, and names are of one set if they agree in groups 1 and 3.
 */
static const struct kind {
	const char *pattern;
	const char *total;  /* what comes before the size of the set, if the names have that */
	unsigned first;	    /* the lowest number */
	bool needs_first;   /* without it, the numbers may be anything, such as LoRA's ranks */
	bool has_more;	    /* a later kind may apply to another number in the name */
	bool is_counted;    /* where the files are a checkpoint's, they record how many they are */
	bool needs_members; /* it is a set only where several files open as one checkpoint */
} kinds[] = {
	/* A rank writes only those of HuggingFaceStorageWriter's files that it has parts of. */
	{ "^(shard-)" NUMBER "-model-[0-9]+(-of-[0-9]+\\.safetensors)$", .first = 1,
	  .has_more = true },
	{ "^(shard-)[0-9]+-model-" NUMBER "(-of-[0-9]+\\.safetensors)$", "-of-", .first = 1 },
	{ "^(.*[-_.])" NUMBER "(-of-[0-9]+" WEIGHTS ")$", "-of-", .first = 1 },
	{ "^(__)" NUMBER "(\\.metadata)$", .first = 0 },
	{ "^(.*world_size_[0-9]+_rank_)" NUMBER "(" WEIGHTS ")$", .total = "world_size_" },
	{ "^(rng_state_|random_states_|consolidated\\.)" NUMBER "(" WEIGHTS ")$", .first = 0 },
	{ "^(.*zero_pp_rank_)" NUMBER "(" WEIGHTS ")$", .has_more = true, .is_counted = true },
	{ "^(.*mp_rank_)" NUMBER "(|_[0-9]+|" WEIGHTS ")$", .is_counted = true },
	{ "^(.*rank-[0-9]+-part-)" NUMBER "(\\.safetensors)$", .has_more = true },
	{ "^(.*rank[-_]?)" NUMBER "(|" WEIGHTS ")$", .needs_first = true },
	{ "^(|.*[^0-9])" NUMBER "(\\.safetensors)$", .first = 1, .needs_members = true },
};

static regex_t patterns[COUNT_OF(kinds)];
static bool compiled;

static void compile(void)
{
	compiled = true;
	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		compiled &= !regcomp(&patterns[i], kinds[i].pattern, REG_EXTENDED | REG_ICASE);
}

struct numbered {
	const struct kind *kind;
	const char *key, *name;
	unsigned long number, total;
};

struct search {
	ARRAY(struct numbered) found;
	struct arena keys;
};

static void search_free(struct search *search)
{
	free(search->found.items);
	arena_free(&search->keys);
}

static int add_name(struct search *search, const char *name, struct ckptfs_error *err)
{
	for (const struct kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
		CLEANUP(buf_free) struct buf key = { 0 };
		struct numbered *found;
		regmatch_t at[4];
		const char *total;

		if (regexec(&patterns[kind - kinds], name, COUNT_OF(at), at, 0))
			continue;
		for (int i = 1; i <= 3; i += 2)
			buf_printf(&key, "%.*s/", (int)(at[i].rm_eo - at[i].rm_so),
				   name + at[i].rm_so);
		found = key.failed ? NULL : ARRAY_PUSH(&search->found);
		if (!found)
			return error_no_memory(err);
		total = kind->total ? strcasestr(name, kind->total) : NULL;
		*found = (struct numbered){ kind, arena_copy(&search->keys, key.data, key.len),
					    name, strtoul(name + at[2].rm_so, NULL, 10),
					    total ? strtoul(total + strlen(kind->total), NULL, 10) :
						    0 };
		if (!found->key)
			return error_no_memory(err);
		if (!kind->has_more)
			break;
	}
	return 0;
}

static int compare_sets(const struct numbered *a, const struct numbered *b)
{
	return COMPARE(a->kind, b->kind) ?: strcmp(a->key, b->key);
}

static int compare_files(const void *left, const void *right)
{
	const struct numbered *a = left, *b = right;

	return compare_sets(a, b) ?: COMPARE(a->number, b->number) ?: strcmp(a->name, b->name);
}

static int check_set(const char *folder, const struct numbered *first, const struct numbered *last,
		     const struct string_list *members, struct string_list *gaps,
		     struct string_list *doubts, struct ckptfs_error *err)
{
	unsigned long begin = MIN(first->number, first->kind->first), next = begin;
	bool is_member = names_find(members, first->name);
	struct ckptfs_error text;

	/* An index has the last word on the files that it names. */
	if ((first->kind->needs_first && first->number) ||
	    (first->kind->needs_members && (!is_member || first == last)) ||
	    (is_member && has_suffix(members->items[0], ".json")))
		return 0;
	for (const struct numbered *file = first; file <= last; file++)
		next += file->number == next;
	if (next <= last->number || next < begin + first->total) {
		error_format(&text, EBADMSG, "%s: number %lu is missing from the files like %s",
			     folder, next, first->name);
		return names_add(gaps, text.message, err);
	}
	if (first->total || !is_member ||
	    (first->kind->is_counted && has_suffix(first->name, ".pt")))
		return 0;
	error_format(&text, EBADMSG, "%s: nothing records how many %s %s may be lost", folder,
		     first->kind->needs_members ? "files there were, so any after" :
						  "ranks saved, so any after that of",
		     last->name);
	return names_add(doubts, text.message, err);
}

int series_check(const struct listing *folder, const struct string_list *members,
		 struct string_list *gaps, struct string_list *doubts, struct ckptfs_error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	CLEANUP(search_free) struct search search = { 0 };
	const struct numbered *found;

	pthread_once(&once, compile);
	if (!compiled)
		return error_no_memory(err);
	for (size_t i = 0; i < folder->names.count; i++)
		TRY(add_name(&search, folder->names.items[i], err));
	found = search.found.items;
	if (!found)
		return 0;
	qsort(search.found.items, search.found.count, sizeof(*found), compare_files);
	for (size_t first = 0, end; first < search.found.count; first = end) {
		for (end = first;
		     end < search.found.count && !compare_sets(&found[first], &found[end]);)
			end++;
		TRY(check_set(folder->path, &found[first], &found[end - 1], members, gaps, doubts,
			      err));
	}
	return 0;
}
