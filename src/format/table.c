#include "format/table.h"

#include "format/index.h"

const struct format *const formats[] = {
	&format_mount, &format_dcp,	  &format_pack, &format_safetensors,
	&format_torch, &format_deepspeed, NULL,
};

const struct format *format_of_index(const char *name)
{
	for (const struct format *const *it = formats; *it; it++)
		if ((*it)->shard_suffix && is_index_name(name, (*it)->shard_suffix))
			return *it;
	return NULL;
}

/* A name that says nothing is taken for the first that comes in shards. */
const struct format *format_of_weights(const char *name)
{
	const struct format *found = format_of_index(basename(name)), *first = NULL;

	for (const struct format *const *it = formats; *it && !found; it++) {
		if (!(*it)->shard_suffix)
			continue;
		first = first ?: *it;
		found = has_suffix(name, (*it)->shard_suffix) ? *it : NULL;
	}
	return found ?: first;
}

bool format_is_description(const char *name)
{
	for (const struct format *const *it = formats; *it; it++)
		if ((*it)->description && !strcmp(name, (*it)->description))
			return true;
	return format_of_index(name);
}

enum part_kind format_part_kind(const char *name)
{
	for (const struct format *const *it = formats; *it; it++) {
		if ((*it)->description && has_suffix(name, (*it)->description))
			return PART_DESCRIPTION;
		if ((*it)->data_suffix && has_suffix(name, (*it)->data_suffix))
			return PART_DATA;
	}
	return PART_NONE;
}
