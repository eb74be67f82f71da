/* The workers' ways to storage outlive transfers, because rings cost something to set up. */
#pragma once

#include "store/io.h"

struct readers *readers_new(void);
void readers_free(struct readers *readers);
/* Frees those that are not in use. */
void readers_trim(struct readers *readers);

/* NULL when out of memory. */
struct io *readers_take(struct readers *readers);
/* Closes its file. */
void readers_return(struct readers *readers, struct io *io);
