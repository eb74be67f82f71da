#include "fs/daemon.h"

#include <stdio.h>
#include <sys/wait.h>
#include <syslog.h>

#include "fs/fs.h"
#include "fs/serve.h"

struct start {
	const struct mount_config *config;
	int report; /* takes one struct ckptfs_error to the waiting parent; -1 afterwards */
};

static void log_to_syslog(enum fuse_log_level level, const char *format, va_list args)
{
	vsyslog((int)level, format, args);
}

static void send_report(struct start *start, const struct ckptfs_error *report)
{
	if (write(start->report, report, sizeof(*report)) < 0)
		syslog(LOG_WARNING, "the command that started this daemon is gone");
	close(start->report);
	start->report = -1;
}

static void detach(void *arg)
{
	struct start *start = arg;
	AUTO_CLOSE int null = open("/dev/null", O_RDWR);
	struct ckptfs_error note;

	/* No sooner: outside an automounter's process group, a look at the mount point hangs. */
	setsid();
	for (int fd = STDIN_FILENO; null >= 0 && fd <= STDERR_FILENO; fd++)
		dup2(null, fd);
	fuse_set_log_func(log_to_syslog);
	error_format(&note, 0, "serving %s at %s", start->config->source,
		     start->config->mountpoint);
	syslog(LOG_INFO, "%s", note.message);
	send_report(start, &(struct ckptfs_error){ 0 });
}

static void stay(void *arg)
{
	(void)arg;
}

static int be_daemon(const struct mount_config *config, int report, struct ckptfs_error *err)
{
	struct start start = { config, report };
	int rc;

	/* The caller's pipes and locks must not live as long as the mount. */
	close_range(STDERR_FILENO + 1, (unsigned)report - 1, 0);
	close_range((unsigned)report + 1, ~0U, 0);
	openlog("ckptfs", LOG_PID, LOG_DAEMON);
	rc = serve(config, detach, &start, err);
	if (start.report >= 0) {
		send_report(&start, err);
		return 0;
	}
	if (rc < 0)
		syslog(LOG_ERR, "%s", err->message);
	return rc;
}

/* Otherwise a descriptor of ours could take a closed stream's number, and be lost in detach(). */
static void fill_standard_streams(void)
{
	int null;

	do
		null = open("/dev/null", O_RDWR);
	while (null >= 0 && null <= STDERR_FILENO);
	closep(&null);
}

int daemon_run(const struct mount_config *config, struct ckptfs_error *err)
{
	AUTO_CLOSE int reports = -1;
	int ends[2];
	pid_t child;

	fill_standard_streams();
	/* So as to keep no filesystem busy. */
	if (chdir("/"))
		return error_set(err, errno, "/: %m");
	/* With one channel to each GPU, a context is made and released in half the time. */
	setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 0);
	if (config->foreground)
		return serve(config, stay, NULL, err);
	if (pipe2(ends, O_CLOEXEC))
		return error_set(err, errno, "cannot start the daemon: %m");
	child = fork();
	if (child == 0) {
		close(ends[0]);
		return be_daemon(config, ends[1], err);
	}
	reports = ends[0];
	closep(&ends[1]);
	if (child < 0)
		return error_set(err, errno, "cannot start the daemon: %m");
	if (TEMP_FAILURE_RETRY(read(reports, err, sizeof(*err))) != sizeof(*err))
		return error_set(err, EIO, "%s: the daemon died while mounting",
				 config->mountpoint);
	if (err->code)
		waitpid(child, NULL, 0);
	return -err->code;
}
