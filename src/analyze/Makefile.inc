libcore_la_SOURCES += \
	src/analyze/stats.h \
	src/base/convert.c \
	src/base/simd.h
