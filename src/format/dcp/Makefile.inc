libcore_la_SOURCES += \
	src/format/dcp/dcp.c \
	src/format/dcp/draft.c \
	src/format/dcp/draft.h \
	src/format/dcp/item.c \
	src/format/dcp/item.h \
	src/format/dcp/metadata.c \
	src/format/dcp/metadata.h \
	src/format/dcp/zstd_item.c \
	src/format/dcp/zstd_item.h
