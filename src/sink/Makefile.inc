libcore_la_SOURCES += \
	src/sink/cufile.h \
	src/sink/dma.c \
	src/sink/dma.h \
	src/sink/gpu.h \
	src/sink/host.c \
	src/sink/host.h
if HAVE_CUDA
libcore_la_SOURCES += \
	src/sink/cufile.c \
	src/sink/driver.c \
	src/sink/driver.h \
	src/sink/gpu.c \
	src/sink/gpu_memory.c \
	src/sink/gpu_queue.c
else
libcore_la_SOURCES += src/sink/gpu_absent.c
endif
