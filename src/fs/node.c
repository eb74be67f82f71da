#include "fs/node.h"

#include <stddef.h>
#include <xxhash.h>

static size_t key_len(const struct node *node)
{
	return offsetof(struct node, name) - offsetof(struct node, parent) + strlen(node->name);
}

uint64_t node_inode(const struct node *parent, const char *name, uint64_t stamp)
{
	return XXH3_64bits_withSeed(name, strlen(name), stamp + (parent ? parent->inode : 0)) >> 1;
}

struct node *node_get(struct nodes *nodes, struct sites *sites, struct node *parent,
		      const char *name, const struct facts *facts, const char *path)
{
	size_t len = strlen(name);
	AUTO_FREE struct node *fresh = calloc(1, sizeof(*fresh) + len + 1);
	CLEANUP(site_putp) struct site *site = path ? site_get(sites, path) : NULL;
	LOCKED(&nodes->lock);
	struct node *known;

	if (!fresh || (path && !site))
		return NULL;
	fresh->parent = parent;
	fresh->stamp = facts->stamp;
	memcpy(fresh->name, name, len + 1);
	known = table_get(&nodes->table, &fresh->parent, key_len(fresh));
	if (known) {
		known->refs++;
		return known;
	}
	if (table_put(&nodes->table, &fresh->parent, key_len(fresh), fresh))
		return NULL;
	fresh->facts = *facts;
	fresh->site = path ? TAKE(site) : parent->site;
	fresh->inode = node_inode(parent, name, facts->stamp);
	fresh->refs = 1;
	if (parent)
		parent->refs++;
	nodes->boxes += facts->entry.kind == KIND_BOX;
	LIST_INSERT_HEAD(&nodes->all, fresh, link);
	return TAKE(fresh);
}

void node_hold(struct nodes *nodes, struct node *node)
{
	LOCKED(&nodes->lock);

	node->refs++;
}

static void node_free(struct node *node)
{
	if (node->facts.entry.kind == KIND_PLACE)
		site_put(node->site);
	view_free(node->stats);
	free(node);
}

void node_put(struct nodes *nodes, struct node *node, uint64_t count)
{
	LOCKED(&nodes->lock);

	while (node->parent && !(node->refs -= count)) {
		struct node *parent = node->parent;

		table_remove(&nodes->table, &node->parent, key_len(node));
		LIST_REMOVE(node, link);
		nodes->boxes -= node->facts.entry.kind == KIND_BOX;
		node_free(node);
		node = parent;
		count = 1;
	}
}

int nodes_each(struct nodes *nodes, bool (*wanted)(void *arg, const struct node *node),
	       void (*visit)(void *arg, struct node *node), void *arg, struct ckptfs_error *err)
{
	AUTO_FREE struct node **chosen = NULL;
	struct node *node;
	size_t count = 0;

	pthread_mutex_lock(&nodes->lock);
	chosen = calloc(nodes->table.count, sizeof(struct node *));
	LIST_FOREACH(node, &nodes->all, link) {
		if (chosen && wanted(arg, node)) {
			node->refs++;
			chosen[count++] = node;
		}
	}
	pthread_mutex_unlock(&nodes->lock);
	for (size_t i = 0; i < count; i++) {
		visit(arg, chosen[i]);
		node_put(nodes, chosen[i], 1);
	}
	return chosen ? 0 : error_no_memory(err);
}

size_t nodes_count(struct nodes *nodes)
{
	LOCKED(&nodes->lock);

	return nodes->table.count;
}

void nodes_free(struct nodes *nodes)
{
	for (struct node *node = LIST_FIRST(&nodes->all), *next; node; node = next) {
		next = LIST_NEXT(node, link);
		node_free(node);
	}
	table_free(&nodes->table);
}
