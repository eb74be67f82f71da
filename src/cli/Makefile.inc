ckptfs_SOURCES += \
	src/cli/assets.c \
	src/cli/assets.h \
	src/cli/bar.c \
	src/cli/bench.c \
	src/cli/cache.c \
	src/cli/cat.c \
	src/cli/cli.h \
	src/cli/diff.c \
	src/cli/export.c \
	src/cli/load.c \
	src/cli/ls.c \
	src/cli/main.c \
	src/cli/mount.c \
	src/cli/pack.c \
	src/cli/page_cache.c \
	src/cli/page_cache.h \
	src/cli/print.h \
	src/cli/source.c \
	src/cli/source.h \
	src/cli/split.c \
	src/cli/split.h \
	src/cli/stats.c \
	src/cli/status.c \
	src/cli/verify.c \
	src/cli/visit.c \
	src/cli/visit.h
