libcore_la_SOURCES += \
	src/format/deepspeed/deepspeed.c \
	src/format/deepspeed/files.c \
	src/format/deepspeed/files.h \
	src/format/deepspeed/partitions.c \
	src/format/deepspeed/save.c \
	src/format/deepspeed/save.h \
	src/format/deepspeed/universal.c

EXTRA_DIST += tests/deepspeed
