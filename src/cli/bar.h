/* The progress bar, and the signals that cancel the work behind it. */
#pragma once

#include "base/progress.h"

/*
 * Runs work on a thread of its own, with a progress bar if standard error is a terminal. SIGINT,
 * SIGTERM and SIGHUP cancel it, so that it cleans up before the command dies of the signal.
 */
int cli_run_task(const char *label, int (*run)(void *, struct progress *, struct ckptfs_error *),
		 void *arg, struct ckptfs_error *err);

/* The same bar and signals for a call that takes a ckptfs_progress_fn: pass cli_bar_update. */
struct cli_bar {
	const char *label;
	uint64_t started;
	bool drawn;
};

void cli_bar_begin(struct cli_bar *bar, const char *label);
int cli_bar_update(void *bar, uint64_t done, uint64_t total);
void cli_bar_end(struct cli_bar *bar);
/* The signal that cancelled a bar's work, or 0. */
int cli_caught_signal(void);
