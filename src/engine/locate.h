/* Finds where chunks' bytes lie, for the formats that only say where their items do. */
#pragma once

#include "engine/order.h"

/* Locates the chunks that the transfer's requests meet. The reads are batched and parallel. */
int locate_chunks(const struct transfer *transfer, unsigned width, struct ckptfs_error *err);
