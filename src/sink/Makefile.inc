libcore_la_SOURCES += \
	src/sink/dma.c \
	src/sink/dma.h \
	src/sink/host.c \
	src/sink/host.h \
	src/sink/kernel.c \
	src/sink/kernel.h
