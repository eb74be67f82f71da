# Libraries that tests load by path. Libtool would build them only for installing.
TEST_AIDS =
noinst_DATA = $(TEST_AIDS)
CLEANFILES += $(TEST_AIDS)

include tests/faults/Makefile.inc

CUDA_DOUBLE = tests/gpu/double/libcuda.so.1
CUDA_DOUBLE_FILES = tests/gpu/double/device.c tests/gpu/double/memory.c tests/gpu/double/stream.c \
	tests/gpu/double/double.h tests/gpu/double/kernels.c tests/gpu/double/kernels.h
CUFILE_DOUBLE = tests/gpu/double/libcufile.so.0
EXTRA_DIST += $(CUDA_DOUBLE_FILES) tests/gpu/double/cufile.c

if HAVE_CUDA
TEST_AIDS += $(CUDA_DOUBLE) $(CUFILE_DOUBLE)
noinst_PROGRAMS += tests/gpu/client
endif

# GCC 14's ASan corrupts its own tables if a library registers its globals while a thread starts.
UNLISTED_GLOBALS = $(if $(findstring sanitize=address,$(CFLAGS)),--param=asan-globals=0)

$(CUDA_DOUBLE): $(CUDA_DOUBLE_FILES) src/codec/encode.c src/codec/frame.h src/gpu/kernels.h
$(CUFILE_DOUBLE): tests/gpu/double/cufile.c $(CUDA_DOUBLE)
$(CUDA_DOUBLE) $(CUFILE_DOUBLE):
	$(AM_V_CCLD)$(MKDIR_P) $(@D) && $(COMPILE) $(LDFLAGS) -fPIC -ftls-model=initial-exec -shared \
		$(UNLISTED_GLOBALS) -Wl,-soname,$(@F) -Wl,-z,nodelete -o $@ $(filter-out %.h %/encode.c,$^)

tests_gpu_client_SOURCES = tests/gpu/client.c
tests_gpu_client_LDADD = libckptfs.la $(CUDA_DOUBLE)
tests_gpu_client_LDFLAGS = -no-install

# On this machine's GPU. Plain `pytest tests/gpu` runs the same tests on the double.
PYTEST = python3 -m pytest
ON_REAL_GPU = cd $(srcdir) && CKPTFS_GPU=real CKPTFS_BUILD=$(abs_builddir) $(PYTEST)

.PHONY: check-gpu check-gds
check-gpu: all
	$(ON_REAL_GPU) tests/gpu tests/python/gpu_*.py --ignore=tests/gpu/test_cufile.py \
		tests/docs/test_programs.py::test_python tests/docs/test_tasks.py::test_serve

# Needs libcufile, and a TMPDIR whose files it accepts.
check-gds: all
	$(ON_REAL_GPU) tests/gpu/test_cufile.py

EXTRA_DIST += tests/gpu/conftest.py \
	tests/gpu/frameworks.py \
	tests/gpu/harness.py \
	tests/gpu/ioctls.py \
	tests/gpu/models.py \
	tests/gpu/test_bypass.py \
	tests/gpu/test_bytes.py \
	tests/gpu/test_changes_double.py \
	tests/gpu/test_cufile.py \
	tests/gpu/test_cufile_double.py \
	tests/gpu/test_daemon_double.py \
	tests/gpu/test_deltas.py \
	tests/gpu/test_driver_double.py \
	tests/gpu/test_footprint_real.py \
	tests/gpu/test_frameworks_real.py \
	tests/gpu/test_ioctl.py \
	tests/gpu/test_kernels.py \
	tests/gpu/test_kernels_double.py \
	tests/gpu/test_programs.py \
	tests/gpu/test_sharing.py \
	tests/gpu/test_snapshots.py \
	tests/gpu/test_snapshots_double.py \
	tests/gpu/test_stress.py
