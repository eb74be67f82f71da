if HAVE_CHECK
check_PROGRAMS += tests/unit/unit
TESTS += tests/unit/unit
endif
tests_unit_unit_CPPFLAGS = $(AM_CPPFLAGS) $(CHECK_CFLAGS)
tests_unit_unit_LDADD = libcore.la $(CHECK_LIBS)
tests_unit_unit_SOURCES = \
	tests/unit/main.c \
	tests/unit/test_base.c \
	tests/unit/test_codec.c \
	tests/unit/test_convert.c \
	tests/unit/test_load.c \
	tests/unit/test_pack.c \
	tests/unit/test_pool.c \
	tests/unit/test_remote.c \
	tests/unit/test_transfer.c \
	tests/unit/test_view.c \
	tests/unit/unit.h
