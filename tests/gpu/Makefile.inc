# Libraries that tests load by path. Libtool would build them only for installing.
TEST_AIDS =
noinst_DATA = $(TEST_AIDS)
CLEANFILES += $(TEST_AIDS)

include tests/faults/Makefile.inc

CUDA_DOUBLE = tests/gpu/double/libcuda.so.1
CUDA_DOUBLE_FILES = tests/gpu/double/device.c tests/gpu/double/memory.c tests/gpu/double/stream.c \
	tests/gpu/double/double.h
EXTRA_DIST += $(CUDA_DOUBLE_FILES)

if HAVE_CUDA
TEST_AIDS += $(CUDA_DOUBLE)
endif

$(CUDA_DOUBLE): $(CUDA_DOUBLE_FILES)
	$(AM_V_CCLD)$(MKDIR_P) $(@D) && $(COMPILE) $(LDFLAGS) -fPIC -shared \
		-Wl,-soname,$(@F) -Wl,-z,nodelete -o $@ $(filter %.c,$^)
