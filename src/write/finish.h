/* Writes out what a writer has collected: the header, the frames, the index and the trailer. */
#pragma once

#include "write/writer.h"

/* A task's work: all from the header to the name. */
int writer_write_pack(void *writer, struct progress *progress, struct ckptfs_error *err);
