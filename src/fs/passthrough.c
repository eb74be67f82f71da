#include "fs/passthrough.h"

#define FUSE_USE_VERSION 312

#include <fuse_lowlevel.h>
#include <sys/ioctl.h>

/* From version 7.40 of the protocol, which is newer than those systems' linux/fuse.h. */
#define INIT_HAS_FLAGS2 (1U << 30)
#define INIT2_PASSTHROUGH (1U << 5)
#define OPEN_NO_FLUSH (1U << 5)
#define OPEN_PASSTHROUGH (1U << 7)
#define BACKING_OPEN _IOW(229, 1, struct backing_map)
#define BACKING_CLOSE _IOW(229, 2, uint32_t)

struct init_answer {
	uint32_t header[4], before[3], flags, between[4], flags2, max_stack_depth, after[6];
};

struct open_answer {
	uint64_t handle;
	uint32_t flags;
	int32_t backing;
};

struct backing_map {
	int32_t fd;
	uint32_t flags;
	uint64_t padding;
};

/* While libfuse answers, its descriptor is a pipe's. */
int passthrough_answer_init(struct fuse_session *session, const struct fuse_buf *request)
{
	int fd = fuse_session_fd(session), ends[2] = { -1, -1 };
	AUTO_CLOSE int connection = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	int rc = connection < 0 ? -1 : pipe2(ends, O_CLOEXEC | O_NONBLOCK);
	AUTO_CLOSE int reading = ends[0];
	AUTO_CLOSE int writing = ends[1];
	struct init_answer answer = { 0 };
	ssize_t size;

	/* ThreadSanitizer follows a descriptor through dup3(), but not through fcntl(). */
	if (rc < 0 || dup3(fd, connection, O_CLOEXEC) < 0 || dup3(writing, fd, O_CLOEXEC) < 0)
		return -errno;
	fuse_session_process_buf(session, request);
	if (dup3(connection, fd, O_CLOEXEC) < 0)
		return -errno;
	size = read(reading, &answer, sizeof(answer));
	answer.flags |= INIT_HAS_FLAGS2;
	answer.flags2 |= INIT2_PASSTHROUGH;
	answer.max_stack_depth = 1;
	return size < 0 || write(fd, &answer, (size_t)size) < 0 ? -errno : 0;
}

int passthrough_add(struct fuse_session *session, int fd)
{
	int backing =
		ioctl(fuse_session_fd(session), BACKING_OPEN, &(struct backing_map){ .fd = fd });

	return backing < 0 ? -errno : backing;
}

void passthrough_remove(struct fuse_session *session, int backing)
{
	ioctl(fuse_session_fd(session), BACKING_CLOSE, &backing);
}

int passthrough_reply_open(struct fuse_req *req, uint64_t handle, int backing)
{
	struct open_answer answer = { handle, OPEN_PASSTHROUGH | OPEN_NO_FLUSH, backing };

	return fuse_reply_buf(req, (const char *)&answer, sizeof(answer));
}
