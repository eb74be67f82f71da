libcore_la_SOURCES += \
	src/engine/block.c \
	src/engine/block.h \
	src/engine/coded.c \
	src/engine/coded.h \
	src/engine/engine.c \
	src/engine/engine.h \
	src/engine/ipc.c \
	src/engine/locate.c \
	src/engine/locate.h \
	src/engine/pool.c \
	src/engine/pool.h \
	src/engine/readers.c \
	src/engine/readers.h \
	src/engine/recode.c \
	src/engine/recode.h \
	src/engine/shortcut.c \
	src/engine/shortcut.h \
	src/engine/slot.c \
	src/engine/slot.h \
	src/engine/transfer.c \
	src/engine/transfer.h \
	src/engine/unit.c \
	src/engine/unit.h \
	src/engine/upload.c \
	src/engine/upload.h \
	src/engine/warm.c \
	src/engine/warm.h
