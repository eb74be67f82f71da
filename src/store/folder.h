/* The back end of local paths and folders. */
#pragma once

#include "store/backend.h"

extern const struct backend backend_local;
