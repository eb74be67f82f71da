#include "fs/privileges.h"

#include <grp.h>
#include <signal.h>
#include <sys/wait.h>

static int failed(struct ckptfs_error *err)
{
	return error_set(err, errno, "run_as: %m");
}

int privileges_suspend(const struct mount_config *config, struct ckptfs_error *err)
{
	if (!config->drops_root)
		return 0;
	if ((*config->user ? initgroups(config->user, config->gid) : setgroups(0, NULL)) ||
	    setegid(config->gid) || seteuid(config->uid))
		return failed(err);
	return 0;
}

int privileges_resume(const struct mount_config *config, struct ckptfs_error *err)
{
	return config->drops_root && (seteuid(0) || setegid(getgid())) ? failed(err) : 0;
}

static _Noreturn void keep(struct fuse_session *session, int lifeline)
{
	sigset_t all;
	char byte;

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	/* Whoever started us may wait for the end of our output. */
	for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
		close(fd);
	while (read(lifeline, &byte, 1) > 0)
		continue;
	fuse_session_unmount(session);
	_exit(0);
}

int privileges_drop(const struct fs *fs, struct keeper *keeper, struct ckptfs_error *err)
{
	const struct mount_config *config = fs->config;
	int ends[2];
	pid_t pid;

	if (!config->drops_root)
		return 0;
	if (pipe2(ends, O_CLOEXEC))
		return failed(err);
	pid = fork();
	closep(&ends[pid ? 0 : 1]);
	if (pid == 0)
		keep(fs->session, ends[0]);
	if (pid < 0) {
		closep(&ends[1]);
		return failed(err);
	}
	*keeper = (struct keeper){ pid, ends[1] };
	return setgid(config->gid) || setuid(config->uid) ? failed(err) : 0;
}

void keeper_dismiss(struct keeper *keeper)
{
	close(keeper->lifeline);
	TEMP_FAILURE_RETRY(waitpid(keeper->pid, NULL, 0));
}
