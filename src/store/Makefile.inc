libcore_la_SOURCES += \
	src/store/file.c \
	src/store/file.h \
	src/store/store.c \
	src/store/store.h
