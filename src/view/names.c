/*
 * A name is percent-encoded. One that is empty or too long keeps what fits of its start, then
 * "%~" and the entry's index, which no encoding can spell.
 */
#include "view/names.h"

#include <stdio.h>

#define LONGEST (NAME_MAX - (sizeof(".npy") - 1))
#define STAND_IN "%~"
#define STAND_IN_ROOM 24

/* Encodes whole characters while they fit in `room`. Returns whether all did. */
static bool encode(char *out, size_t room, const char *name, size_t len)
{
	bool only_dots = len <= 2 && strspn(name, ".") == len;
	size_t at = 0, used = 0;

	while (at < len) {
		size_t char_len = utf8_char_len(name + at, len - at), count = MAX(char_len, 1);
		bool escaped = only_dots || !char_len || name[at] == '%' || name[at] == '/' ||
			       utf8_control(name + at, char_len) >= 0;

		if (used + count * (escaped ? 3 : 1) > room)
			break;
		for (; count; count--, at++) {
			if (escaped)
				used += (size_t)sprintf(out + used, "%%%02X", (uint8_t)name[at]);
			else
				out[used++] = name[at];
		}
	}
	out[used] = '\0';
	return at == len;
}

static struct entry_name entry_name(const char *name, size_t len, size_t index)
{
	struct entry_name file;

	if (!encode(file.text, LONGEST, name, len) || !len) {
		encode(file.text, LONGEST - STAND_IN_ROOM, name, len);
		snprintf(strchr(file.text, '\0'), STAND_IN_ROOM, "%s%zu", STAND_IN, index);
	}
	return file;
}

struct entry_name tensor_file_name(const struct tensor *tensor)
{
	return entry_name(tensor->name, tensor->name_len, tensor->index);
}

struct entry_name value_file_name(const struct value *value)
{
	return entry_name(value->name, value->name_len, value->index);
}

/* The index in a stand-in, or SIZE_MAX. */
static size_t stand_in_index(const char *file)
{
	const char *mark = strstr(file, STAND_IN);

	return mark ? strtoull(mark + strlen(STAND_IN), NULL, 10) : SIZE_MAX;
}

/* Lenient, since the callers encode what they find and compare. */
static void *find_decoded(const struct table *names, const char *file)
{
	char name[NAME_MAX];
	size_t len = 0;

	for (; *file && len < sizeof(name); file++) {
		if (file[0] == '%' && file[1] && file[2]) {
			name[len++] = (char)strtoul((char[]){ file[1], file[2], '\0' }, NULL, 16);
			file += 2;
		} else {
			name[len++] = *file;
		}
	}
	return table_get(names, name, len);
}

const struct tensor *tensor_by_file_name(const struct catalog *catalog, const char *name)
{
	size_t index = stand_in_index(name);
	const struct tensor *tensor = index < catalog->tensors.count ?
					      catalog->tensors.items[index] :
					      find_decoded(&catalog->tensor_names, name);

	return tensor && !strcmp(tensor_file_name(tensor).text, name) ? tensor : NULL;
}

const struct value *value_by_file_name(const struct catalog *catalog, const char *name)
{
	size_t index = stand_in_index(name);
	const struct value *value = index < catalog->values.count ?
					    catalog->values.items[index] :
					    find_decoded(&catalog->value_names, name);

	return value && !strcmp(value_file_name(value).text, name) ? value : NULL;
}
