/* The ckptfs command: finds the subcommand, and reports its failure. */
#include <signal.h>

#include "cli/bar.h"
#include "cli/command.h"

#define EXIT_TROUBLE 2

static const struct command *const commands[] = {
	&command_mount, &command_umount, &command_ls,	  &command_cat,	   &command_stats,
	&command_diff,	&command_export, &command_pack,	  &command_verify, &command_load,
	&command_warm,	&command_evict,	 &command_status, &command_bench,
};

static void print_usage(FILE *out)
{
	fputs("Usage: ckptfs COMMAND [ARGUMENTS]\n\n"
	      "Shows model checkpoints as files, and loads them into GPU memory.\n\n",
	      out);
	for (size_t i = 0; i < COUNT_OF(commands); i++)
		fprintf(out, "  %-7s %-17s %s\n", commands[i]->name, commands[i]->operands,
			commands[i]->summary);
	fputs("\nSee 'ckptfs COMMAND --help' or 'man ckptfs'.\n", out);
}

static int dispatch(int argc, char **argv, struct ckptfs_error *err)
{
	if (!argc) {
		print_usage(stderr);
		return EXIT_TROUBLE;
	}
	if (!strcmp(argv[0], "--help") || !strcmp(argv[0], "-h") || !strcmp(argv[0], "help")) {
		print_usage(stdout);
		return 0;
	}
	if (!strcmp(argv[0], "--version")) {
		printf("ckptfs %s\n", ckptfs_version());
		return 0;
	}
	for (size_t i = 0; i < COUNT_OF(commands); i++)
		if (!strcmp(argv[0], commands[i]->name))
			return command_run(commands[i], argc, argv, err);
	return error_set(err, EINVAL, "unknown command '%s'; see 'ckptfs --help'", argv[0]);
}

int main(int argc, char **argv)
{
	struct ckptfs_error err = { 0 };
	int status = dispatch(argc - 1, argv + 1, &err);

	if (status >= 0 && (fflush(stdout) || ferror(stdout)))
		status = error_set(&err, errno, "standard output: %m");
	if (cli_caught_signal()) {
		signal(cli_caught_signal(), SIG_DFL);
		raise(cli_caught_signal());
	}
	if (status < 0 && status != -EPIPE)
		fprintf(stderr, "ckptfs: %s\n", err.message);
	return status < 0 ? EXIT_TROUBLE : status;
}
