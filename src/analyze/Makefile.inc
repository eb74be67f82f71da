libcore_la_SOURCES += \
	src/analyze/diff.c \
	src/analyze/diff.h \
	src/analyze/numbers.c \
	src/analyze/numbers.h \
	src/analyze/scan.c \
	src/analyze/scan.h \
	src/analyze/stats.c \
	src/analyze/stats.h \
	src/base/convert.c \
	src/base/simd.h
ckptfs_SOURCES += src/cli/diff.c src/cli/print.h src/cli/stats.c
EXTRA_DIST += $(wildcard $(srcdir)/tests/analyze/*.py)
tests_unit_unit_SOURCES += tests/unit/test_convert.c
