/* ckptfs stats of a run: a row for each step. */
#pragma once

#include "analyze/steps.h"
#include "cli/reading.h"

/* `like` has the engine, the options and the run's folder. Returns 1 if it finds NaN or Inf. */
int stats_show_run(const struct reading *like, const struct steps *steps, bool json,
		   struct ckptfs_error *err);
