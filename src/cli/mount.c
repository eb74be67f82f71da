/* ckptfs mount and ckptfs umount. */
#include "cli/command.h"
#include "fs/daemon.h"
#include "fs/mountpoint.h"

static int run_mount(const struct args *args, struct ckptfs_error *err)
{
	struct mount_config config = { .options = args->options,
				       .foreground = args_flag(args, "foreground"),
				       .sloppy = args_flag(args, "sloppy"),
				       .keep_gpu = args_flag(args, "keep_gpu"),
				       .allow_other = args_flag(args, "allow_other"),
				       .owner = getuid() };
	const char *list;

	for (size_t at = 0; (list = args_next(args, "options", &at));)
		TRY(config_parse(&config, list, err));
	if (args_flag(args, "dry-run"))
		return 0;
	TRY(config_set_paths(&config, args->operands[0], args->operands[1], err));
	return daemon_run(&config, err);
}

const struct command command_mount = {
	.name = "mount",
	.operands = "SOURCE DIR",
	.summary = "show a checkpoint, or a tree of them, as files",
	.details =
		"Shows a checkpoint, or a folder tree of them, as read-only files under DIR, and returns\n"
		"once the mount works. -o takes the options below as KEY=VALUE, and also auto_unmount,\n"
		"passthrough=SIZE and run_as=USER.",
	.min_operands = 2,
	.max_operands = 2,
	.takes = TAKES_OPTIONS,
	.flags =
		(const struct flag[]){
			{ "foreground", 'f', NULL, "stay in the foreground, and log to stderr" },
			{ "options", 'o', "LIST", "mount options, with commas between them" },
			{ "sloppy", 's', NULL, "ignore unknown mount options" },
			{ "dry-run", 0, NULL, "only check the options" },
			{ "keep_gpu", 0, NULL, "keep the CUDA context between loads" },
			{ "allow_other", 0, NULL, "let in other users who can read the source" },
			{ 0 },
		},
	.run = run_mount,
};

static int run_umount(const struct args *args, struct ckptfs_error *err)
{
	char path[PATH_MAX];

	TRY(mountpoint_find(args->operands[0], path, err));
	return mountpoint_unmount(path, err);
}

const struct command command_umount = {
	.name = "umount",
	.operands = "DIR",
	.summary = "undo a mount, even if its daemon has died",
	.min_operands = 1,
	.max_operands = 1,
	.run = run_umount,
};
