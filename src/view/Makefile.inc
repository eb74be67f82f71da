libcore_la_SOURCES += \
	src/view/columns.c \
	src/view/columns.h \
	src/view/data.c \
	src/view/dcp.c \
	src/view/dcp.h \
	src/view/fold.c \
	src/view/fold.h \
	src/view/folder.c \
	src/view/folder.h \
	src/view/manifest.c \
	src/view/names.c \
	src/view/names.h \
	src/view/npy.c \
	src/view/safetensors.c \
	src/view/segments.c \
	src/view/segments.h \
	src/view/stream.c \
	src/view/stream.h \
	src/view/suggest.c \
	src/view/suggest.h \
	src/view/summary.c \
	src/view/summary.h \
	src/view/terms.c \
	src/view/terms.h \
	src/view/value.c \
	src/view/view.c \
	src/view/view.h

EXTRA_DIST += tests/views
