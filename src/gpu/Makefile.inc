libcore_la_SOURCES += \
	src/gpu/cufile.h \
	src/gpu/gpu.h
if HAVE_CUDA
libcore_la_SOURCES += \
	src/gpu/cufile.c \
	src/gpu/driver.c \
	src/gpu/driver.h \
	src/gpu/gpu.c \
	src/gpu/memory.c \
	src/gpu/queue.c
else
libcore_la_SOURCES += src/gpu/absent.c
endif
