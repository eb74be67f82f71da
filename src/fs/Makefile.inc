ckptfs_SOURCES += \
	src/fs/config.c \
	src/fs/config.h \
	src/fs/daemon.c \
	src/fs/daemon.h \
	src/fs/directory.c \
	src/fs/directory.h \
	src/fs/fs.c \
	src/fs/fs.h \
	src/fs/handle.c \
	src/fs/handle.h \
	src/fs/history.c \
	src/fs/history.h \
	src/fs/image.c \
	src/fs/image.h \
	src/fs/ioctl.c \
	src/fs/keeper.c \
	src/fs/keeper.h \
	src/fs/lookup.c \
	src/fs/lookup.h \
	src/fs/loop.c \
	src/fs/loop.h \
	src/fs/mountpoint.c \
	src/fs/mountpoint.h \
	src/fs/node.c \
	src/fs/node.h \
	src/fs/operations.c \
	src/fs/operations.h \
	src/fs/passthrough.c \
	src/fs/passthrough.h \
	src/fs/prefill.c \
	src/fs/prefill.h \
	src/fs/privileges.c \
	src/fs/privileges.h \
	src/fs/requests.c \
	src/fs/requests.h \
	src/fs/resolve.c \
	src/fs/resolve.h \
	src/fs/serve.c \
	src/fs/serve.h \
	src/fs/site.c \
	src/fs/site.h \
	src/fs/snapshot.c \
	src/fs/snapshot.h \
	src/fs/tree.c \
	src/fs/tree.h

EXTRA_DIST += $(patsubst $(srcdir)/%,%,$(wildcard $(srcdir)/tests/mount/*.py))

if FUZZERS
noinst_PROGRAMS += tests/fuzz/ioctl
endif
tests_fuzz_ioctl_SOURCES = tests/mount/fuzz_ioctl.c src/fs/requests.c
tests_fuzz_ioctl_LDADD = libcore.la
tests_fuzz_ioctl_LDFLAGS = -Xcompiler -fsanitize=fuzzer
