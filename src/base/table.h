/* A hash table from byte strings to pointers. Zero is an empty table. It does not copy keys. */
#pragma once

#include <stddef.h>

struct table {
	struct table_entry *entries;
	size_t count, capacity;
};

/* NULL when the key is absent. */
void *table_get(const struct table *table, const void *key, size_t len);
/* `value` must not be NULL. Returns 0, -EEXIST or -ENOMEM. */
int table_put(struct table *table, const void *key, size_t len, const void *value);
void table_remove(struct table *table, const void *key, size_t len);
void table_free(struct table *table);
