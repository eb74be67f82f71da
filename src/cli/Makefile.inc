ckptfs_SOURCES += \
	src/cli/bar.c \
	src/cli/cli.h \
	src/cli/load.c \
	src/cli/main.c \
	src/cli/split.c \
	src/cli/split.h
