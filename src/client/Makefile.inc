libcore_la_SOURCES += \
	src/client/assets.c \
	src/client/bounce.c \
	src/client/bounce.h \
	src/client/bypass.c \
	src/client/bypass.h \
	src/client/checkpoint.c \
	src/client/checkpoint.h \
	src/client/ipc.c \
	src/client/ipc.h \
	src/client/link.c \
	src/client/link.h \
	src/client/load.h \
	src/client/loader.c \
	src/client/marks.c \
	src/client/marks.h \
	src/client/route.c \
	src/client/route.h
