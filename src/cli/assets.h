/* What export and pack say about a model's other files. */
#pragma once

#include "catalog/catalog.h"

/* Tells standard error which were taken and from where, which were left, and if a config lacks. */
void cli_report_assets(const struct catalog *catalog);
