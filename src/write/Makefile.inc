libcore_la_SOURCES += \
	src/write/batches.c \
	src/write/folder.c \
	src/write/output.c \
	src/write/output.h \
	src/write/writer.c \
	src/write/writer.h

ckptfs_SOURCES += src/cli/pack.c src/cli/verify.c
