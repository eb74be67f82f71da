libcore_la_SOURCES += \
	src/write/base.c \
	src/write/base.h \
	src/write/batches.c \
	src/write/batches.h \
	src/write/capture.c \
	src/write/capture.h \
	src/write/commit.c \
	src/write/encoder.c \
	src/write/encoder.h \
	src/write/finish.c \
	src/write/finish.h \
	src/write/needed.c \
	src/write/needed.h \
	src/write/output.c \
	src/write/output.h \
	src/write/pieces.c \
	src/write/pieces.h \
	src/write/recall.c \
	src/write/recall.h \
	src/write/safetensors.c \
	src/write/safetensors.h \
	src/write/snapshot.c \
	src/write/snapshot.h \
	src/write/staging.c \
	src/write/staging.h \
	src/write/start.c \
	src/write/state.h \
	src/write/temporary.c \
	src/write/temporary.h \
	src/write/writer.c \
	src/write/writer.h

noinst_PROGRAMS += tests/pack/save
tests_pack_save_SOURCES = tests/pack/save.c
tests_pack_save_LDADD = libcore.la
EXTRA_DIST += tests/pack/fixtures $(wildcard $(srcdir)/tests/pack/*.py)
