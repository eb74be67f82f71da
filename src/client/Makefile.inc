libcore_la_SOURCES += \
	src/client/assets.c \
	src/client/bounce.c \
	src/client/checkpoint.c \
	src/client/checkpoint.h \
	src/client/ipc.c \
	src/client/link.c \
	src/client/link.h \
	src/client/load.c \
	src/client/load.h \
	src/client/marks.c \
	src/client/route.c
