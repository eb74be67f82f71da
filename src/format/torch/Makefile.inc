libcore_la_SOURCES += \
	src/format/torch/array.c \
	src/format/torch/array.h \
	src/format/torch/blob.c \
	src/format/torch/blob.h \
	src/format/torch/dtensor.c \
	src/format/torch/dtensor.h \
	src/format/torch/emit.c \
	src/format/torch/emit.h \
	src/format/torch/entries.c \
	src/format/torch/entries.h \
	src/format/torch/file.c \
	src/format/torch/file.h \
	src/format/torch/tensor.c \
	src/format/torch/tensor.h \
	src/format/torch/text.c \
	src/format/torch/text.h \
	src/format/torch/torch.c \
	src/format/torch/verify.c \
	src/format/torch/verify.h
