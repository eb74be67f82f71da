libcore_la_SOURCES += \
	src/format/pack/delta.c \
	src/format/pack/delta.h \
	src/format/pack/entries.c \
	src/format/pack/entries.h \
	src/format/pack/extents.c \
	src/format/pack/extents.h \
	src/format/pack/frames.c \
	src/format/pack/frames.h \
	src/format/pack/pack.c \
	src/format/pack/pack.h \
	src/format/pack/packs.c \
	src/format/pack/packs.h \
	src/format/pack/planes.c \
	src/format/pack/planes.h \
	src/format/pack/stored.c \
	src/format/pack/stored.h
