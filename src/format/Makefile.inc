libcore_la_SOURCES += \
	src/format/assets.c \
	src/format/config.c \
	src/format/config.h \
	src/format/folder.c \
	src/format/folder.h \
	src/format/format.c \
	src/format/format.h \
	src/format/index.c \
	src/format/index.h \
	src/format/list.c \
	src/format/list.h \
	src/format/mount.c \
	src/format/mount.h \
	src/format/overwrite.c \
	src/format/overwrite.h \
	src/format/ranks.c \
	src/format/ranks.h \
	src/format/reader.c \
	src/format/reader.h \
	src/format/walk.c

EXTRA_DIST += tests/formats

noinst_PROGRAMS += tests/bench/plan_rank
tests_bench_plan_rank_LDADD = libcore.la
