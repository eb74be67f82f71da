libcore_la_SOURCES += \
	src/plan/copy.c \
	src/plan/copy.h \
	src/plan/plan.c \
	src/plan/plan.h \
	src/plan/request.c \
	src/plan/request.h
