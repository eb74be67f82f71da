libcore_la_SOURCES += \
	src/store/net/aws.h \
	src/store/net/credentials.c \
	src/store/net/fetch.c \
	src/store/net/http.c \
	src/store/net/http.h \
	src/store/net/hub.c \
	src/store/net/libraries.c \
	src/store/net/libraries.h \
	src/store/net/lookup.c \
	src/store/net/memo.c \
	src/store/net/memo.h \
	src/store/net/profiles.c \
	src/store/net/remote.h \
	src/store/net/reply.c \
	src/store/net/s3.c \
	src/store/net/s3.h \
	src/store/net/senders.c \
	src/store/net/senders.h \
	src/store/net/session.c \
	src/store/net/session.h \
	src/store/net/sigv4.c \
	src/store/net/text.c \
	src/store/net/text.h \
	src/store/net/upload.c \
	src/store/net/upload.h \
	src/store/net/web.c
