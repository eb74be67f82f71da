libcore_la_SOURCES += \
	src/format/safetensors/draft.c \
	src/format/safetensors/draft.h \
	src/format/safetensors/folder.c \
	src/format/safetensors/folder.h \
	src/format/safetensors/header.c \
	src/format/safetensors/header.h \
	src/format/safetensors/metadata.c \
	src/format/safetensors/metadata.h \
	src/format/safetensors/safetensors.c
