libcore_la_SOURCES += \
	src/format/pack/entries.c \
	src/format/pack/entries.h \
	src/format/pack/frames.c \
	src/format/pack/frames.h \
	src/format/pack/layout.c \
	src/format/pack/layout.h \
	src/format/pack/pack.c \
	src/format/pack/pack.h \
	src/format/pack/planes.c \
	src/format/pack/planes.h
