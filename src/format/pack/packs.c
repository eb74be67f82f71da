#include "format/pack/packs.h"

static void free_packs(void *state)
{
	struct packs *packs = state;

	for (size_t i = 0; i < packs->all.count; i++) {
		free(packs->all.items[i]->index);
		free(packs->all.items[i]->extents.items);
		free(packs->all.items[i]->sources.items);
	}
	catalog_free(packs->base);
	free(packs->reference);
	string_list_free(&packs->further);
	free(packs->all.items);
	decoder_shelf_free(&packs->shelf);
}

struct packs *packs_of(const struct catalog *catalog)
{
	return catalog->free_state == free_packs ? catalog->state : NULL;
}

struct pack *packs_add(struct catalog *catalog)
{
	struct pack *pack = arena_alloc(&catalog->arena, sizeof(*pack)), **place;
	struct packs *packs = catalog->state;

	if (!packs && (packs = catalog->state = arena_alloc(&catalog->arena, sizeof(*packs))))
		*packs = (struct packs){ .catalog = catalog, .lock = PTHREAD_MUTEX_INITIALIZER };
	if (!pack || !packs)
		return NULL;
	catalog->free_state = free_packs;
	pack->packs = packs;
	pack->shelf = &packs->shelf;
	place = ARRAY_PUSH(&packs->all);
	return place ? *place = pack : NULL;
}
