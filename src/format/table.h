/* The table of formats, and what it says of a file's name. */
#pragma once

#include "format/reader.h"

extern const struct format format_mount, format_dcp, format_pack, format_safetensors, format_torch,
	format_deepspeed;

/* In order of precedence. Ends with NULL. */
extern const struct format *const formats[];

/* The format of the shards, if the name is that of an index; else NULL. */
const struct format *format_of_index(const char *name);
/* The format of a weights file or an index that a model's config leads to. */
const struct format *format_of_weights(const char *name);

/* Whether a name is that of an index or of DCP's metadata. Only format_open() takes those. */
bool format_is_description(const char *name);
/* Whether a name is that of a file that is only ever part of a folder's checkpoint. */
enum part_kind { PART_NONE, PART_DESCRIPTION, PART_DATA } format_part_kind(const char *name);
