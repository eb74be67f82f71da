libcore_la_SOURCES += \
	src/engine/engine.c \
	src/engine/engine.h \
	src/engine/gate.c \
	src/engine/gate.h \
	src/engine/locate.c \
	src/engine/locate.h \
	src/engine/pool.c \
	src/engine/pool.h \
	src/engine/reader.c \
	src/engine/reader.h \
	src/engine/remote.c \
	src/engine/residency.c \
	src/engine/residency.h \
	src/engine/ring.c \
	src/engine/ring.h \
	src/engine/slot.c \
	src/engine/slot.h \
	src/engine/transfer.c \
	src/engine/transfer.h \
	src/engine/unit.c \
	src/engine/unit.h \
	src/engine/upload.c \
	src/engine/upload.h \
	src/engine/warm.c \
	src/engine/warm.h \
	src/engine/workers.c \
	src/engine/workers.h
