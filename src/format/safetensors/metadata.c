#include "format/safetensors/metadata.h"

#include <jansson.h>

/* What nearly every file says is not worth keeping: the safetensors/ view says it anyway. */
static bool is_usual(const struct safetensors_note *note)
{
	return text_is(note->key, "format") && text_is(note->value, "pt");
}

static int merge(json_t *kept, const struct safetensors_header *header)
{
	for (size_t i = 0; i < header->notes.count; i++) {
		const struct safetensors_note *note = &header->notes.items[i];

		if (!json_object_getn(kept, note->key.data, note->key.len) &&
		    json_object_setn_new_nocheck(
			    kept, note->key.data, note->key.len,
			    json_stringn_nocheck(note->value.data, note->value.len)))
			return -ENOMEM;
	}
	/* transformers wants a format in any file that has metadata. */
	return json_object_get(kept, "format") ?
		       0 :
		       json_object_set_new(kept, "format", json_string("pt"));
}

int safetensors_keep_metadata(struct catalog *catalog, const struct safetensors_header *header,
			      struct ckptfs_error *err)
{
	struct asset *asset = catalog_asset(catalog, METADATA_ASSET);
	json_auto_t *kept = NULL;
	AUTO_FREE char *text = NULL;
	struct bytes bytes = { 0 };

	if (!header->notes.count || (header->notes.count == 1 && is_usual(header->notes.items)))
		return 0;
	kept = asset ? json_loads(asset->bytes.literal, JSON_ALLOW_NUL, NULL) : json_object();
	text = kept && merge(kept, header) == 0 ? json_dumps(kept, JSON_COMPACT) : NULL;
	if (text && asset && strlen(text) == asset->bytes.size)
		return 0;
	bytes.size = text ? strlen(text) : 0;
	bytes.literal = text ? arena_copy(&catalog->arena, text, bytes.size) : NULL;
	if (!bytes.literal)
		return error_no_memory(err);
	if (asset)
		asset->bytes = bytes;
	return catalog_add_asset(catalog, METADATA_ASSET, &bytes, err);
}
