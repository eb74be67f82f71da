/* Readers outlive transfers, because rings cost something to set up; their open files do not. */
#pragma once

#include "engine/reader.h"

struct readers *readers_new(void);
void readers_free(struct readers *readers);
/* Frees the readers that are not in use. */
void readers_trim(struct readers *readers);

/* A reader of that catalog's files, which counts what it reads in `tally`. */
int reader_take(struct engine *engine, const struct catalog *catalog, struct tally *tally,
		struct reader **out, struct ckptfs_error *err);
void reader_return(struct reader *reader);
DEFINE_CLEANUP(struct reader, reader_return)
