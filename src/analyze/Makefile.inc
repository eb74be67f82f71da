libcore_la_SOURCES += \
	src/analyze/census.c \
	src/analyze/census.h \
	src/analyze/diff.c \
	src/analyze/diff.h \
	src/analyze/distance.c \
	src/analyze/distance.h \
	src/analyze/numbers.c \
	src/analyze/numbers.h \
	src/analyze/scan.c \
	src/analyze/scan.h \
	src/analyze/series.c \
	src/analyze/series.h \
	src/analyze/stats.c \
	src/analyze/stats.h \
	src/analyze/steps.c \
	src/analyze/steps.h \
	src/analyze/trainer.c \
	src/analyze/trainer.h \
	src/analyze/weights.c \
	src/analyze/weights.h
EXTRA_DIST += $(wildcard $(srcdir)/tests/analyze/*.py)
