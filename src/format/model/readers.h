/* Who may read a model's files, and so a copy of them. */
#pragma once

#include "catalog/catalog.h"
#include "store/audience.h"

/* Of the file that the model calls `name`. The folder that holds the model does not count. */
struct audience audience_in_model(const struct file *file, const char *name);
/* Of all the catalog's files but its assets. */
struct audience weights_audience(const struct catalog *catalog);
/* Who may read a copy of the catalog's assets, and of the weights that they go with. */
struct audience assets_audience(const struct catalog *catalog);
