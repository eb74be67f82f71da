#include "cli/command.h"

#include <getopt.h>

#include "format/folder.h"
#include "store/path.h"

#define MAX_FLAGS 48
#define FIRST_LONG 256 /* getopt's value for flag 0, past every letter */

/* A command's own flags, then the shared options that it takes, then --help. */
struct flag_table {
	struct flag flags[MAX_FLAGS];
	int own, count;
};

static void list_flags(const struct command *command, struct flag_table *table)
{
	for (const struct flag *flag = command->flags; flag && flag->name; flag++)
		table->flags[table->count++] = *flag;
	table->own = table->count;
	for (const struct option_spec *spec = option_specs; spec->key; spec++)
		if (command->takes &
		    (spec->is_engine_setting ? TAKES_ENGINE_SETTINGS : TAKES_SELECTION))
			table->flags[table->count++] =
				(struct flag){ spec->key, 0, spec->operand, spec->help };
	table->flags[table->count++] = (struct flag){ "help", 'h', NULL, "show this text" };
}

static void print_help(const struct command *command, const struct flag_table *table)
{
	printf("Usage: ckptfs %s [OPTIONS] %s\n\n%s\n\n", command->name, command->operands,
	       command->details ? command->details : command->summary);
	for (const struct flag *flag = table->flags; flag < table->flags + table->count; flag++) {
		int width = flag->letter ? printf("  -%c, ", flag->letter) : printf("      ");

		width += printf("--%s %s", flag->name, flag->operand ? flag->operand : "");
		printf("%*s%s\n", MAX(28 - width, 1), "", flag->help);
	}
}

/* The index of the next flag given; -1 at the end; or -EINVAL. */
static int next_flag(const struct flag_table *table, int argc, char **argv,
		     struct ckptfs_error *err)
{
	struct option longs[MAX_FLAGS + 1] = { 0 };
	char letters[2 * MAX_FLAGS + 2] = ":", *end = letters + 1;
	int found;

	for (int i = 0; i < table->count; i++) {
		const struct flag *flag = &table->flags[i];

		longs[i] =
			(struct option){ flag->name, flag->operand != NULL, NULL, FIRST_LONG + i };
		if (flag->letter)
			end += sprintf(end, "%c%s", flag->letter, flag->operand ? ":" : "");
	}
	found = getopt_long(argc, argv, letters, longs, NULL);
	if (found == -1)
		return -1;
	for (int i = 0; i < table->count; i++)
		if (found == FIRST_LONG + i || found == table->flags[i].letter)
			return i;
	/* Inside a group of letters, such as -json, optind has not moved on yet. */
	if (found == '?' && optopt && optopt < FIRST_LONG)
		return error_set(err, EINVAL, "unknown option '-%c'; see 'ckptfs %s --help'",
				 optopt, argv[0]);
	return error_set(err, EINVAL, "%s '%s'; see 'ckptfs %s --help'",
			 found == ':' ? "no value given for" : "unknown option", argv[optind - 1],
			 argv[0]);
}

static void args_free(struct args *args)
{
	ckptfs_options_free(args->options);
	free(args->flags.items);
}

int command_run(const struct command *command, int argc, char **argv, struct ckptfs_error *err)
{
	CLEANUP(args_free) struct args args = { .options = ckptfs_options_new() };
	CLEANUP(string_list_free) struct string_list operands = { 0 };
	struct flag_table table = { 0 };

	if (!args.options)
		return error_no_memory(err);
	list_flags(command, &table);
	for (int i; (i = next_flag(&table, argc, argv, err)) != -1;) {
		struct given_flag *given;

		TRY(i);
		if (i == table.count - 1) {
			print_help(command, &table);
			return 0;
		}
		if (i >= table.own) {
			TRY(ckptfs_options_set(args.options, table.flags[i].name, optarg, err));
			continue;
		}
		given = ARRAY_PUSH(&args.flags);
		if (!given)
			return error_no_memory(err);
		*given = (struct given_flag){ table.flags[i].name, optarg ? optarg : "" };
	}
	args.operands = argv + optind;
	args.count = argc - optind;
	if (args.count < command->min_operands || args.count > command->max_operands)
		return error_set(err, EINVAL, "usage: ckptfs %s [OPTIONS] %s", command->name,
				 command->operands);
	/* From here on, no message can show a URL's secrets. */
	for (int i = 0; i < args.count; i++) {
		char **clean = ARRAY_PUSH(&operands);

		args.ends_in_slash = has_suffix(args.operands[i], "/");
		TRY(clean ? path_clean(args.operands[i], clean, err) : error_no_memory(err));
		args.operands[i] = *clean;
	}
	return command->run(&args, err);
}
