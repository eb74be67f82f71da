#include "fs/keeper.h"

#include <signal.h>
#include <sys/wait.h>

#include "fs/mountpoint.h"

static _Noreturn void keep(const struct fs *fs, int lifeline)
{
	sigset_t all;
	char byte;

	setsid();
	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	/* Whoever started us may wait for the end of our output. */
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		close(fd);
	/* So the mount dies with the daemon. */
	close(fuse_session_fd(fs->session));
	while (read(lifeline, &byte, 1) > 0)
		continue;
	_exit(mountpoint_clear(fs->rules.mountpoint, NULL) > 0);
}

/* libfuse's own auto_unmount leaves a user's mount in place unless it has allow_other. */
int keeper_start(const struct fs *fs, struct keeper *keeper, struct ckptfs_error *err)
{
	int ends[2];
	pid_t pid;

	if (!fs->config->drops_root && !fs->config->auto_unmount)
		return 0;
	if (pipe2(ends, O_CLOEXEC))
		return error_set(err, errno, "cannot start the process that unmounts: %m");
	pid = fork();
	closep(&ends[pid ? 0 : 1]);
	if (pid == 0)
		keep(fs, ends[0]);
	if (pid < 0) {
		closep(&ends[1]);
		return error_set(err, errno, "cannot start the process that unmounts: %m");
	}
	*keeper = (struct keeper){ pid, ends[1] };
	return 0;
}

bool keeper_dismiss(const struct keeper *keeper)
{
	int status = 0;

	close(keeper->lifeline);
	TEMP_FAILURE_RETRY(waitpid(keeper->pid, &status, 0));
	return WIFEXITED(status) && WEXITSTATUS(status);
}
