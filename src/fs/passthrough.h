/*
 * FUSE passthrough, which has the kernel read and map an open file from another file, its backing.
 * libfuse has calls for this only from 3.17 on, which Debian 12 and Ubuntu 24.04 lack.
 */
#pragma once

#include "base/util.h"

struct fuse_buf;
struct fuse_req;
struct fuse_session;

/* Lets libfuse answer the kernel's INIT, and adds the wish for passthrough to that answer. */
int passthrough_answer_init(struct fuse_session *session, const struct fuse_buf *request);
/* Returns the backing's number, which is positive, or a negative errno. */
int passthrough_add(struct fuse_session *session, int fd);
/* Files that are open or mapped keep it. */
void passthrough_remove(struct fuse_session *session, int backing);
int passthrough_reply_open(struct fuse_req *req, uint64_t handle, int backing);
