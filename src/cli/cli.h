/* What the commands share: their description, parsed arguments, and a progress bar. */
#pragma once

#include <stdio.h>

#include "base/options.h"
#include "base/progress.h"

struct flag {
	const char *name;    /* "json" for --json */
	char letter;	     /* or 0 */
	const char *operand; /* such as "N", or NULL if it takes none */
	const char *help;
};

struct given_flag {
	const char *name, *value;
};

struct args {
	char **operands;
	int count;
	struct ckptfs_options *options;
	/* The command's own flags, in the order given. One without an operand has the value "". */
	ARRAY(struct given_flag) flags;
};

/* The last value given for a flag, or NULL. */
const char *args_flag(const struct args *args, const char *name);

#define DEVICE_CPU (-1)

/* "cpu", "cuda" or "cuda:N", as DEVICE_CPU or an ordinal. */
int cli_parse_device(const char *text, int *ordinal, struct ckptfs_error *err);

enum takes {
	TAKES_ENGINE_SETTINGS = 1, /* --io, --threads and the like */
	TAKES_SELECTION = 2,	   /* --select, --strip, --dtype and the like */
	TAKES_OPTIONS = 3,
};

struct command {
	const char *name, *operands, *summary;
	const char *details; /* more for --help, or NULL */
	int min_operands, max_operands;
	enum takes takes;
	const struct flag *flags; /* ends with a NULL name; may be NULL */
	/* Returns the exit status, 0 or 1; or a negative errno, which is reported and exits 2. */
	int (*run)(const struct args *args, struct ckptfs_error *err);
};

extern const struct command command_mount, command_umount, command_ls, command_cat, command_stats,
	command_diff, command_export, command_pack, command_verify, command_load, command_warm,
	command_evict, command_status, command_bench;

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
