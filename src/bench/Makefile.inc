ckptfs_SOURCES += \
	src/bench/bench.c \
	src/bench/bench.h \
	src/bench/report.c \
	src/bench/report.h \
	src/bench/target.c \
	src/bench/target.h \
	src/bench/tune.c \
	src/bench/tune.h

noinst_PROGRAMS += tests/bench/slowfs
tests_bench_slowfs_SOURCES = tests/bench/slowfs.c
tests_bench_slowfs_CPPFLAGS = $(AM_CPPFLAGS) $(FUSE_CFLAGS)
tests_bench_slowfs_LDADD = $(FUSE_LIBS)
