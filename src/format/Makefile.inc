libcore_la_SOURCES += \
	src/format/assets.c \
	src/format/config.c \
	src/format/config.h \
	src/format/dcp.c \
	src/format/dcp_item.c \
	src/format/dcp_item.h \
	src/format/dcp_metadata.c \
	src/format/dcp_metadata.h \
	src/format/dcp_replicas.c \
	src/format/dcp_replicas.h \
	src/format/dtensor.c \
	src/format/dtensor.h \
	src/format/folder.c \
	src/format/folder.h \
	src/format/format.c \
	src/format/format.h \
	src/format/index.c \
	src/format/index.h \
	src/format/json.c \
	src/format/json.h \
	src/format/mount.c \
	src/format/mount.h \
	src/format/overwrite.c \
	src/format/overwrite.h \
	src/format/pickle.c \
	src/format/pickle.h \
	src/format/pickle_heap.c \
	src/format/pickle_heap.h \
	src/format/pickle_opcodes.h \
	src/format/pickle_text.c \
	src/format/pickle_text.h \
	src/format/reader.c \
	src/format/reader.h \
	src/format/safetensors.c \
	src/format/safetensors_folder.c \
	src/format/safetensors_folder.h \
	src/format/safetensors_header.c \
	src/format/safetensors_header.h \
	src/format/safetensors_metadata.c \
	src/format/safetensors_metadata.h \
	src/format/torch.c \
	src/format/torch_blob.c \
	src/format/torch_blob.h \
	src/format/torch_entries.c \
	src/format/torch_entries.h \
	src/format/torch_file.c \
	src/format/torch_file.h \
	src/format/torch_tensor.c \
	src/format/torch_tensor.h \
	src/format/walk.c \
	src/format/zip.c \
	src/format/zip.h \
	src/format/zstd_item.c \
	src/format/zstd_item.h

EXTRA_DIST += tests/formats

noinst_PROGRAMS += tests/bench/plan_rank
tests_bench_plan_rank_LDADD = libcore.la
