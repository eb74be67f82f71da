libcore_la_SOURCES += \
	src/parse/json.c \
	src/parse/json.h \
	src/parse/pickle.c \
	src/parse/pickle.h \
	src/parse/pickle_heap.c \
	src/parse/pickle_heap.h \
	src/parse/pickle_objects.h \
	src/parse/pickle_opcodes.h \
	src/parse/zip.c \
	src/parse/zip.h
