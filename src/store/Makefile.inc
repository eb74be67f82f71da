libcore_la_SOURCES += \
	src/store/audience.c \
	src/store/audience.h \
	src/store/backend.h \
	src/store/crc_log.c \
	src/store/crc_log.h \
	src/store/file.c \
	src/store/file.h \
	src/store/folder.c \
	src/store/io.c \
	src/store/io.h \
	src/store/local.c \
	src/store/pages.c \
	src/store/pages.h \
	src/store/path.c \
	src/store/path.h \
	src/store/relative.c \
	src/store/relative.h \
	src/store/residency.c \
	src/store/residency.h \
	src/store/ring.c \
	src/store/ring.h \
	src/store/source.c \
	src/store/source.h \
	src/store/store.c \
	src/store/store.h
