#include "fs/loop.h"

#include <signal.h>

/* libfuse starts a thread whenever none is free, so loads that block theirs hold nothing up. */
#define MAX_THREADS 16384
#define MAX_IDLE_THREADS MAX_BACKGROUND /* or each burst of read-ahead would start them anew */
/* Boxes can be named without end, and the kernel forgets them only when memory runs short. */
#define MAX_BOXES 65536
#define WAKE_SIGNAL SIGUSR1
#define RETRY_US 2000

struct server {
	struct fs *fs;
	struct fuse_loop_config *threads;
	pthread_t thread, caller;
	int rc;
};

/* A signal that is ignored, as under nohup, stays so. */
static sigset_t awaited_signals(void)
{
	static const int numbers[] = { SIGTERM, SIGINT, SIGHUP };
	struct sigaction action;
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, WAKE_SIGNAL);
	for (size_t i = 0; i < COUNT_OF(numbers); i++)
		if (!sigaction(numbers[i], NULL, &action) && action.sa_handler != SIG_IGN)
			sigaddset(&set, numbers[i]);
	return set;
}

static void wake(int number)
{
	(void)number;
}

void loop_hold_signals(void)
{
	sigset_t set = awaited_signals();

	pthread_sigmask(SIG_BLOCK, &set, NULL);
	sigaction(WAKE_SIGNAL, &(struct sigaction){ .sa_handler = wake }, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN); /* `ulimit -f` applies to images too */
}

static void *serve_requests(void *arg)
{
	struct server *server = arg;
	sigset_t set = awaited_signals();

	sigdelset(&set, WAKE_SIGNAL);
	pthread_sigmask(SIG_SETMASK, &set, NULL);
	server->rc = fuse_session_loop_mt(server->fs->session, server->threads);
	server->fs->stopping = true;
	pthread_kill(server->caller, WAKE_SIGNAL);
	return NULL;
}

static bool is_box(void *fs, const struct node *node)
{
	(void)fs;
	return node->facts.entry.kind == KIND_BOX;
}

/* One that is open stays usable. */
static void forget_name(void *fs, struct node *node)
{
	fuse_lowlevel_notify_inval_entry(((struct fs *)fs)->session, (fuse_ino_t)node->parent,
					 node->name, strlen(node->name));
}

static void tend(struct fs *fs)
{
	handles_rest(&fs->handles);
	images_drop(&fs->images, NULL, engine_tend(fs->engine));
	sites_tend(fs->sites);
	if (fs->nodes.boxes > MAX_BOXES)
		nodes_each(&fs->nodes, is_box, forget_name, fs, NULL);
}

/* Requests are served until the last call has ended, since a call may be waiting for one. */
static void stop(struct server *server)
{
	struct fs *fs = server->fs;

	fs->stopping = true;
	prefills_close(&fs->prefills);
	for (; handles_held(&fs->handles, HELD_CALLS); usleep(RETRY_US))
		calls_cancel(&fs->handles, NULL);
	fuse_session_exit(fs->session);
	/* libfuse looks at that flag only when a signal breaks its wait. */
	for (; pthread_tryjoin_np(server->thread, NULL); usleep(RETRY_US))
		pthread_kill(server->thread, WAKE_SIGNAL);
}

int loop_run(struct fs *fs, void (*ready)(void *arg), void *arg, struct ckptfs_error *err)
{
	struct server server = { fs, fuse_loop_cfg_create(), .caller = pthread_self() };
	sigset_t signals = awaited_signals();
	enum loop_end end = LOOP_DISCONNECTED;
	int rc;

	if (!server.threads)
		return error_no_memory(err);
	fuse_loop_cfg_set_max_threads(server.threads, MAX_THREADS);
	fuse_loop_cfg_set_idle_threads(server.threads, MAX_IDLE_THREADS);
	rc = thread_start(&server.thread, serve_requests, &server);
	if (rc == 0) {
		ready(arg);
		while (!fs->stopping && end != LOOP_SIGNALLED) {
			int number =
				sigtimedwait(&signals, NULL, &(struct timespec){ .tv_sec = 1 });

			if (number < 0)
				tend(fs);
			else if (number != WAKE_SIGNAL)
				end = LOOP_SIGNALLED;
		}
		stop(&server);
		/* A thread gets that error if an unmount catches it taking a request. */
		rc = server.rc == -ECONNABORTED ? 0 : server.rc;
	}
	fuse_loop_cfg_destroy(server.threads);
	return rc < 0 ? error_set(err, -rc, "%s: %s", fs->rules.mountpoint, strerror(-rc)) :
			(int)end;
}
