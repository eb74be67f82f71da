/* The workers' ways to storage outlive transfers, because rings cost something to set up. */
#pragma once

#include "catalog/catalog.h"
#include "engine/engine.h"

struct readers *readers_new(void);
void readers_free(struct readers *readers);
/* Frees those that are not in use. */
void readers_trim(struct readers *readers);

/* One for that catalog's files, which counts what it reads in `tally`. NULL when out of memory. */
struct io *readers_take(struct engine *engine, const struct catalog *catalog, struct tally *tally);
/* Closes its file. */
void readers_return(struct engine *engine, struct io *io);
