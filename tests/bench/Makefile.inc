noinst_PROGRAMS += tests/bench/disk
tests_bench_disk_SOURCES = tests/bench/disk.c

EXTRA_DIST += tests/bench/peers.txt \
	$(wildcard $(srcdir)/tests/bench/*.py $(srcdir)/tests/bench/board/*.py)
