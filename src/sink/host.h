/* Carries out a copy between two places in host memory, converting on the way. */
#pragma once

#include "plan/copy.h"

/* Reorders and uses up the copy. */
void host_copy(struct copy *copy);
