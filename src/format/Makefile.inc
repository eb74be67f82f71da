libcore_la_SOURCES += \
	src/format/assets.c \
	src/format/folder.c \
	src/format/folder.h \
	src/format/format.c \
	src/format/format.h \
	src/format/index.c \
	src/format/index.h \
	src/format/json.c \
	src/format/json.h \
	src/format/reader.c \
	src/format/reader.h \
	src/format/safetensors.c \
	src/format/safetensors_folder.c \
	src/format/safetensors_folder.h \
	src/format/safetensors_header.c \
	src/format/safetensors_header.h \
	src/format/walk.c
