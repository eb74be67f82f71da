EXTRA_DIST += examples/average.py examples/sync_weights.py

# Linked against the double, so that they build without a driver. They run with either.
if HAVE_CUDA
noinst_PROGRAMS += examples/ioctl_load examples/rank_load
endif
examples_ioctl_load_SOURCES = examples/ioctl_load.c
examples_ioctl_load_LDADD = $(CUDA_DOUBLE)
examples_rank_load_SOURCES = examples/rank_load.c
examples_rank_load_LDADD = libckptfs.la $(CUDA_DOUBLE)
examples_rank_load_LDFLAGS = -no-install
