libcore_la_SOURCES += \
	src/write/output.c \
	src/write/output.h
