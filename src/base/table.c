/* Open addressing with linear probing, at most half full. */
#include "base/table.h"

#include <xxhash.h>

#include "base/util.h"

struct table_entry {
	const void *key;
	uint32_t len, hash; /* small entries make a large table quicker to fill */
	const void *value;  /* NULL in a free entry */
};

/* The entry that has the key, or the free one where it belongs. */
static struct table_entry *find(const struct table *table, const void *key, size_t len,
				uint32_t hash)
{
	for (size_t at = hash;; at++) {
		struct table_entry *entry = &table->entries[at & (table->capacity - 1)];

		if (!entry->value ||
		    (entry->hash == hash && entry->len == len && !memcmp(entry->key, key, len)))
			return entry;
	}
}

/* For a key that the table does not have. */
static void insert(struct table *table, struct table_entry entry)
{
	size_t at = entry.hash;

	while (table->entries[at & (table->capacity - 1)].value)
		at++;
	table->entries[at & (table->capacity - 1)] = entry;
}

static int grow(struct table *table)
{
	struct table larger = { .count = table->count, .capacity = MAX(table->capacity * 2, 16) };

	larger.entries = calloc(larger.capacity, sizeof(*larger.entries));
	if (!larger.entries)
		return -ENOMEM;
	for (size_t i = 0; i < table->capacity; i++)
		if (table->entries[i].value)
			insert(&larger, table->entries[i]);
	free(table->entries);
	*table = larger;
	return 0;
}

void *table_get(const struct table *table, const void *key, size_t len)
{
	return table->count ? (void *)find(table, key, len, XXH3_64bits(key, len))->value : NULL;
}

int table_put(struct table *table, const void *key, size_t len, const void *value)
{
	uint32_t hash = XXH3_64bits(key, len);
	struct table_entry *entry;

	if (len > UINT32_MAX)
		return -ENOMEM;
	if (table->count * 2 >= table->capacity)
		TRY(grow(table));
	entry = find(table, key, len, hash);
	if (entry->value)
		return -EEXIST;
	*entry = (struct table_entry){ key, len, hash, value };
	table->count++;
	return 0;
}

void table_remove(struct table *table, const void *key, size_t len)
{
	struct table_entry *entry =
		table->count ? find(table, key, len, XXH3_64bits(key, len)) : NULL;

	if (!entry || !entry->value)
		return;
	entry->value = NULL;
	table->count--;
	/* Those that follow may have probed past the freed entry. */
	for (size_t at = (size_t)(entry - table->entries) + 1;; at++) {
		struct table_entry *next = &table->entries[at & (table->capacity - 1)];
		struct table_entry moved = *next;

		if (!moved.value)
			return;
		next->value = NULL;
		insert(table, moved);
	}
}

void table_free(struct table *table)
{
	free(table->entries);
	*table = (struct table){ 0 };
}
