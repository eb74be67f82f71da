#include "store/store.h"

#include <xxhash.h>

void store_init(struct store *store, const struct file *file, const struct store_codec *codec,
		uint64_t part, uint64_t size)
{
	uint64_t seed = codec ? part + 1 : 0;

	*store = (struct store){ .file = file,
				 .codec = codec,
				 .size = size,
				 .key = XXH3_64bits_withSeed(&file->id, sizeof(file->id), seed) };
}
