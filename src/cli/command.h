/* What describes a command, and how a command line becomes its arguments. */
#pragma once

#include <stdio.h>

#include "cli/args.h"

struct flag {
	const char *name;    /* "json" for --json */
	char letter;	     /* or 0 */
	const char *operand; /* such as "N", or NULL if it takes none */
	const char *help;
};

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

/* Parses `argv`, which begins with the command's name, and runs it or prints its help. */
int command_run(const struct command *command, int argc, char **argv, struct ckptfs_error *err);
