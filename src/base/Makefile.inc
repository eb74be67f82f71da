libcore_la_SOURCES += \
	src/base/arena.c \
	src/base/arena.h \
	src/base/box.c \
	src/base/box.h \
	src/base/buf.c \
	src/base/buf.h \
	src/base/convert.c \
	src/base/convert.h \
	src/base/dtype.c \
	src/base/dtype.h \
	src/base/error.c \
	src/base/error.h \
	src/base/memory.c \
	src/base/memory.h \
	src/base/options.c \
	src/base/options.h \
	src/base/progress.c \
	src/base/progress.h \
	src/base/simd.h \
	src/base/table.c \
	src/base/table.h \
	src/base/util.c \
	src/base/util.h \
	src/base/version.c
