libcore_la_SOURCES += \
	src/base/floats.h \
	src/base/portable.h \
	src/codec/avx2.c \
	src/codec/avx2.h \
	src/codec/changes.h \
	src/codec/decode.c \
	src/codec/differ.c \
	src/codec/differ.h \
	src/codec/encode.c \
	src/codec/frame.h \
	src/codec/rank.h
