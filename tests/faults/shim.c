/*
 * Makes a program's calls fail, through LD_PRELOAD. tests/faults/inject.py drives it.
 *
 *   FAULT_CALL          kinds to count, with commas: alloc, open, read, write, sync, rename, thread
 *   FAULT_AT            the counted call that fails, from 1; with FAULT_ONWARD, all later ones too
 *   FAULT_ERRNO         its errno; with FAULT_KILL, the process gets SIGKILL instead
 *   FAULT_REPORT        a file to create when that call is reached
 *   FAULT_ARMED         count and delay calls only while this file exists
 *   FAULT_PATH          leave alone files whose path does not contain this
 *   FAULT_SHORT         reads and writes move only a part
 *   FAULT_EINTR         every other read and write is interrupted
 *   FAULT_DELAY_US      added to each read that is not made through io_uring
 *   FAULT_SHRINK        a file is cut to this many bytes as it is mapped
 *   FAULT_NO_DIRECT     "open": O_DIRECT is refused by open and fcntl; "io": by reads and writes
 *   FAULT_NO_FALLOCATE  it is not supported
 *   FAULT_NO_URING      a seccomp filter answers EPERM, as Docker's does
 *
 * Only reads and writes of regular files are touched. One that goes through liburing can be
 * shortened or fail, but its errno is always EBADF.
 */
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <limits.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { PAGE = 4096 };

/* The definition that this file hides. */
#define NEXT(name)                                       \
	({                                               \
		static void *_Atomic next_;              \
		if (!next_)                              \
			next_ = dlsym(RTLD_NEXT, #name); \
		(__typeof__(&(name)))next_;              \
	})

static struct {
	const char *call, *report, *armed, *path, *no_direct;
	long at, error, delay_us, shrink;
	bool onward, kill, shorten, interrupt, no_fallocate;
} fault;

static _Atomic long calls;

static long number(const char *name)
{
	const char *value = getenv(name);

	return value ? strtol(value, NULL, 10) : 0;
}

static void block_uring(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog program = { sizeof(filter) / sizeof(filter[0]), filter };

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
	    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) {
		perror("fault shim: seccomp");
		abort();
	}
}

__attribute__((constructor)) static void set_up(void)
{
	fault.report = getenv("FAULT_REPORT");
	fault.armed = getenv("FAULT_ARMED");
	fault.path = getenv("FAULT_PATH");
	fault.no_direct = getenv("FAULT_NO_DIRECT");
	fault.at = number("FAULT_AT");
	fault.error = number("FAULT_ERRNO");
	fault.delay_us = number("FAULT_DELAY_US");
	fault.shrink = number("FAULT_SHRINK");
	fault.onward = number("FAULT_ONWARD");
	fault.kill = number("FAULT_KILL");
	fault.shorten = number("FAULT_SHORT");
	fault.interrupt = number("FAULT_EINTR");
	fault.no_fallocate = number("FAULT_NO_FALLOCATE");
	if (number("FAULT_NO_URING"))
		block_uring();
	fault.call = getenv("FAULT_CALL");
}

static bool is_armed(void)
{
	int saved = errno;
	bool armed = !fault.armed || !syscall(SYS_faccessat, AT_FDCWD, fault.armed, F_OK);

	errno = saved;
	return armed;
}

static bool is_counted(const char *kind)
{
	for (const char *at = fault.call; at; at = strchr(at, ',')) {
		at += *at == ',';
		if (!strncmp(at, kind, strlen(kind)))
			return true;
	}
	return false;
}

/* Counts a call. If it is to fail, sets errno: to `usual`, unless another was chosen. */
static bool fails(const char *kind, int usual)
{
	long call;

	if (!is_counted(kind) || !is_armed())
		return false;
	call = ++calls;
	if (call < fault.at || (call > fault.at && !fault.onward))
		return false;
	if (fault.report)
		syscall(SYS_mknodat, AT_FDCWD, fault.report, S_IFREG | 0666, 0);
	if (fault.kill)
		kill(getpid(), SIGKILL);
	errno = fault.error ? (int)fault.error : usual;
	return true;
}

static bool refuse(int error)
{
	errno = error;
	return true;
}

static bool descriptor_matches(int fd)
{
	char link[32], path[PATH_MAX] = "";

	if (!fault.path)
		return true;
	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	return readlink(link, path, sizeof(path) - 1) > 0 && strstr(path, fault.path);
}

static bool path_matches(int folder, const char *path)
{
	return !fault.path || strstr(path, fault.path) ||
	       (folder != AT_FDCWD && descriptor_matches(folder));
}

/* Defines a call that returns `failure` if `condition` holds, and otherwise goes ahead. */
#define WRAP(type, name, parameters, arguments, condition, failure)    \
	type name parameters                                           \
	{                                                              \
		return (condition) ? (failure) : NEXT(name) arguments; \
	}

/* ---- Memory and threads ---- */

static _Thread_local __attribute__((tls_model("initial-exec"))) bool spared;

#define NO_MEMORY (!spared && fails("alloc", ENOMEM))

/* A sanitizer calls this as a thread starts, and aborts if it runs out of memory. */
int pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes)
{
	int rc;

	spared = true;
	rc = NEXT(pthread_getattr_np)(thread, attributes);
	spared = false;
	return rc;
}

WRAP(void *, malloc, (size_t size), (size), NO_MEMORY, NULL)
WRAP(void *, calloc, (size_t count, size_t size), (count, size), NO_MEMORY, NULL)
WRAP(void *, realloc, (void *old, size_t size), (old, size), size &&NO_MEMORY, NULL)
WRAP(void *, aligned_alloc, (size_t unit, size_t size), (unit, size), NO_MEMORY, NULL)
WRAP(int, posix_memalign, (void **out, size_t unit, size_t size), (out, unit, size), NO_MEMORY,
     ENOMEM)
/* AddressSanitizer's versions of these three do not call the ones above. */
WRAP(void *, reallocarray, (void *old, size_t count, size_t size), (old, count, size), NO_MEMORY,
     NULL)
WRAP(char *, strdup, (const char *text), (text), NO_MEMORY, NULL)
WRAP(char *, strndup, (const char *text, size_t len), (text, len), NO_MEMORY, NULL)
WRAP(int, pthread_create,
     (pthread_t * thread, const pthread_attr_t *attr, void *(*run)(void *), void *arg),
     (thread, attr, run, arg), fails("thread", EAGAIN), errno)

void *mmap64(void *at, size_t size, int prot, int flags, int fd, off64_t offset)
{
	char link[32];

	if (flags & MAP_ANONYMOUS) {
		if (NO_MEMORY)
			return MAP_FAILED;
	} else if (fault.shrink && descriptor_matches(fd)) {
		snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
		if (truncate(link, fault.shrink))
			abort();
	}
	return NEXT(mmap64)(at, size, prot, flags, fd, offset);
}

/* ---- Opening, syncing and renaming ---- */

static bool refuses_direct(const char *where, int flags)
{
	return (flags & O_DIRECT) && fault.no_direct && !strcmp(fault.no_direct, where) &&
	       refuse(EINVAL);
}

static bool open_fails(int folder, const char *path, int flags)
{
	return path_matches(folder, path) &&
	       (refuses_direct("open", flags) || fails("open", EMFILE));
}

#define LAST_ARGUMENT(type, after)                \
	({                                        \
		va_list args_;                    \
		va_start(args_, after);           \
		type last_ = va_arg(args_, type); \
		va_end(args_);                    \
		last_;                            \
	})
#define MODE \
	((flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? LAST_ARGUMENT(mode_t, flags) : 0)

WRAP(int, open64, (const char *path, int flags, ...), (path, flags, MODE),
     open_fails(AT_FDCWD, path, flags), -1)
WRAP(int, openat64, (int folder, const char *path, int flags, ...), (folder, path, flags, MODE),
     open_fails(folder, path, flags), -1)
WRAP(FILE *, fopen64, (const char *path, const char *mode), (path, mode),
     open_fails(AT_FDCWD, path, 0), NULL)

int fcntl64(int fd, int command, ...)
{
	long argument = LAST_ARGUMENT(long, command);

	if (command == F_SETFL && descriptor_matches(fd) && refuses_direct("open", (int)argument))
		return -1;
	return NEXT(fcntl64)(fd, command, argument);
}

#define SYNC_FAILS (descriptor_matches(fd) && fails("sync", EIO))
#define RENAME_FAILS(folder) (path_matches(folder, to) && fails("rename", EIO))

WRAP(int, fsync, (int fd), (fd), SYNC_FAILS, -1)
WRAP(int, fdatasync, (int fd), (fd), SYNC_FAILS, -1)
WRAP(int, rename, (const char *from, const char *to), (from, to), RENAME_FAILS(AT_FDCWD), -1)
WRAP(int, renameat, (int at, const char *from, int folder, const char *to), (at, from, folder, to),
     RENAME_FAILS(folder), -1)
WRAP(int, renameat2, (int at, const char *from, int folder, const char *to, unsigned flags),
     (at, from, folder, to, flags), RENAME_FAILS(folder), -1)
WRAP(int, linkat, (int at, const char *from, int folder, const char *to, int flags),
     (at, from, folder, to, flags), RENAME_FAILS(folder), -1)

/* ---- Reading and writing ---- */

static bool is_target(int fd)
{
	struct stat status;

	return fd > STDERR_FILENO && !fstat(fd, &status) && S_ISREG(status.st_mode) &&
	       descriptor_matches(fd);
}

static bool io_fails(const char *kind, int fd)
{
	static _Thread_local bool interrupted;

	if (!is_target(fd))
		return false;
	if (fault.interrupt && (interrupted = !interrupted))
		return refuse(EINTR);
	if (fault.delay_us && !strcmp(kind, "read") && is_armed())
		usleep((useconds_t)fault.delay_us);
	return (fault.no_direct && refuses_direct("io", fcntl(fd, F_GETFL))) || fails(kind, EIO);
}

/* About half; with O_DIRECT, whole pages, as from a real filesystem. */
static size_t part(int fd, size_t size)
{
	size_t half = (size + 1) / 2;

	if (!fault.shorten || !is_target(fd))
		return size;
	if (fcntl(fd, F_GETFL) & O_DIRECT)
		return half < PAGE ? size : half - half % PAGE;
	return half;
}

/* The first vector alone is a short transfer. */
static int some(int fd, int count)
{
	return fault.shorten && count && is_target(fd) ? 1 : count;
}

WRAP(ssize_t, read, (int fd, void *to, size_t size), (fd, to, part(fd, size)), io_fails("read", fd),
     -1)
WRAP(ssize_t, pread64, (int fd, void *to, size_t size, off64_t at), (fd, to, part(fd, size), at),
     io_fails("read", fd), -1)
WRAP(ssize_t, preadv64, (int fd, const struct iovec *to, int count, off64_t at),
     (fd, to, some(fd, count), at), io_fails("read", fd), -1)
WRAP(ssize_t, preadv64v2, (int fd, const struct iovec *to, int count, off64_t at, int flags),
     (fd, to, some(fd, count), at, flags), io_fails("read", fd), -1)
WRAP(ssize_t, write, (int fd, const void *from, size_t size), (fd, from, part(fd, size)),
     io_fails("write", fd), -1)
WRAP(ssize_t, pwrite64, (int fd, const void *from, size_t size, off64_t at),
     (fd, from, part(fd, size), at), io_fails("write", fd), -1)
WRAP(ssize_t, pwritev64, (int fd, const struct iovec *from, int count, off64_t at),
     (fd, from, some(fd, count), at), io_fails("write", fd), -1)
WRAP(int, ftruncate64, (int fd, off64_t size), (fd, size), is_target(fd) && fails("write", EIO), -1)
WRAP(int, fallocate64, (int fd, int mode, off64_t at, off64_t size), (fd, mode, at, size),
     is_target(fd) && (fault.no_fallocate ? refuse(EOPNOTSUPP) : fails("write", ENOSPC)), -1)

/* Edits the entries that liburing is about to hand to the kernel. */
static struct io_uring *spoiled(struct io_uring *ring)
{
	for (unsigned i = ring->sq.sqe_head; i != ring->sq.sqe_tail; i++) {
		struct io_uring_sqe *entry = &ring->sq.sqes[i & *ring->sq.kring_mask];
		bool reads = entry->opcode == IORING_OP_READ;

		if ((!reads && entry->opcode != IORING_OP_WRITE) || !is_target(entry->fd))
			continue;
		entry->len = (unsigned)part(entry->fd, entry->len);
		/* The kernel answers a misaligned O_DIRECT transfer with EINVAL. */
		if (refuses_direct("io", fcntl(entry->fd, F_GETFL)))
			entry->off |= 1;
		else if (fails(reads ? "read" : "write", EBADF))
			entry->fd = -1;
	}
	return ring;
}

int io_uring_submit(struct io_uring *ring)
{
	return NEXT(io_uring_submit)(spoiled(ring));
}

int io_uring_submit_and_wait(struct io_uring *ring, unsigned count)
{
	return NEXT(io_uring_submit_and_wait)(spoiled(ring), count);
}
