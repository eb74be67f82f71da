#include "view/suggest.h"

#include <ctype.h>

#define MAX_TYPED 200
#define MAX_SUGGESTIONS 3

/* The shortest of the names that are nearest. */
struct suggestions {
	const char *typed;
	size_t typed_len;
	unsigned distance;
	const char *names[MAX_SUGGESTIONS + 1];
	size_t count;
};

/* The fewest edits that make `typed` a part of `name`, so that a missing prefix costs nothing. */
static unsigned distance_within(const char *typed, size_t typed_len, const char *name)
{
	unsigned edits[MAX_TYPED + 1], best = (unsigned)typed_len;

	for (unsigned i = 0; i <= typed_len; i++)
		edits[i] = i;
	for (; *name; name++) {
		unsigned diagonal = 0;

		for (size_t i = 1; i <= typed_len; i++) {
			bool differs = tolower((uint8_t)typed[i - 1]) != tolower((uint8_t)*name);
			unsigned replaced = diagonal + differs;

			diagonal = edits[i];
			edits[i] = MIN(replaced, MIN(edits[i], edits[i - 1]) + 1);
		}
		best = MIN(best, edits[typed_len]);
	}
	return best;
}

static void consider(struct suggestions *near, const char *name)
{
	unsigned distance = distance_within(near->typed, near->typed_len, name);
	size_t at;

	if (distance > near->distance)
		return;
	if (distance < near->distance)
		near->count = 0;
	near->distance = distance;
	for (at = near->count; at && strlen(near->names[at - 1]) > strlen(name); at--)
		near->names[at] = near->names[at - 1];
	near->names[at] = name;
	near->count = MIN(near->count + 1, MAX_SUGGESTIONS);
}

int no_such_entry(const struct catalog *catalog, const char *name, struct ckptfs_error *err)
{
	struct suggestions near = { .typed = name, .typed_len = strnlen(name, MAX_TYPED) };
	CLEANUP(buf_free) struct buf text = { 0 };

	near.distance = (unsigned)near.typed_len / 3;
	for (size_t i = 0; i < catalog->tensors.count; i++)
		consider(&near, catalog->tensors.items[i]->name);
	for (size_t i = 0; i < catalog->values.count; i++)
		consider(&near, catalog->values.items[i]->name);
	for (size_t i = 0; i < near.count; i++)
		buf_printf(&text, "%s '%s'", i ? " or" : "did you mean", near.names[i]);
	buf_puts(&text, near.count ? "?" : "see 'ckptfs ls'");
	TRY(buf_check(&text, err));
	return error_set(err, ENOENT, "%s: no tensor or value is named '%s'; %s", catalog->path,
			 name, text.data);
}
