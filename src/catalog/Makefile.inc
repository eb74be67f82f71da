libcore_la_SOURCES += \
	src/catalog/build.c \
	src/catalog/build.h \
	src/catalog/cast.c \
	src/catalog/cast.h \
	src/catalog/catalog.c \
	src/catalog/catalog.h \
	src/catalog/chunk_index.c \
	src/catalog/chunk_index.h \
	src/catalog/derive.c \
	src/catalog/derive.h \
	src/catalog/nesting.c \
	src/catalog/nesting.h \
	src/catalog/rename.c \
	src/catalog/rename.h \
	src/catalog/seal.c \
	src/catalog/select.c \
	src/catalog/select.h
