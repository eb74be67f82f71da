ckptfs_SOURCES += \
	src/bench/bench.c \
	src/bench/bench.h \
	src/bench/report.c \
	src/bench/report.h \
	src/bench/target.c \
	src/bench/target.h \
	src/bench/tune.c \
	src/bench/tune.h \
	src/cli/bench.c
