libcore_la_SOURCES += \
	src/format/audit.c \
	src/format/audit.h \
	src/format/compare.c \
	src/format/compare.h \
	src/format/entries.c \
	src/format/entries.h \
	src/format/faults.c \
	src/format/faults.h \
	src/format/folder.c \
	src/format/folder.h \
	src/format/foreign.c \
	src/format/foreign.h \
	src/format/format.c \
	src/format/format.h \
	src/format/index.c \
	src/format/index.h \
	src/format/list.c \
	src/format/list.h \
	src/format/model/assets.c \
	src/format/model/assets.h \
	src/format/model/config.c \
	src/format/model/config.h \
	src/format/model/loader.c \
	src/format/model/loader.h \
	src/format/model/names.c \
	src/format/model/names.h \
	src/format/model/readers.c \
	src/format/model/readers.h \
	src/format/model/references.c \
	src/format/model/references.h \
	src/format/mount.c \
	src/format/mount.h \
	src/format/overwrite.c \
	src/format/overwrite.h \
	src/format/ranks.c \
	src/format/ranks.h \
	src/format/reader.h \
	src/format/settle.c \
	src/format/settle.h \
	src/format/survey.c \
	src/format/survey.h \
	src/format/table.c \
	src/format/table.h \
	src/format/walk.c \
	src/format/walk.h

EXTRA_DIST += tests/formats

noinst_PROGRAMS += tests/bench/plan_rank
tests_bench_plan_rank_LDADD = libcore.la
