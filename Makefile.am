# One make for the whole project. Each folder lists its own files in a Makefile.inc.
ACLOCAL_AMFLAGS = -I build-aux/m4

AM_CPPFLAGS = -D_GNU_SOURCE -D_FILE_OFFSET_BITS=64 -I$(srcdir)/src -I$(srcdir)/src/include \
	$(LIB_CFLAGS) $(NET_CFLAGS) $(CUDA_CFLAGS)
AM_CFLAGS = -std=gnu11 -pthread -fvisibility=hidden -Wall -Wextra -Wshadow -Wformat=2 \
	-Wmissing-prototypes -Wstrict-prototypes -Wvla -Wno-format-nonliteral $(WERROR)

# The whole library with its internals, for the command and the tests.
noinst_LTLIBRARIES = libcore.la
libcore_la_SOURCES =
libcore_la_LIBADD = $(LIB_LIBS) -lm

lib_LTLIBRARIES = libckptfs.la
libckptfs_la_SOURCES =
libckptfs_la_LIBADD = libcore.la
# The soname follows the major version.
libckptfs_la_LDFLAGS = -version-number $(subst .,:,$(VERSION)) \
	-Wl,--version-script=$(srcdir)/src/libckptfs.map
EXTRA_libckptfs_la_DEPENDENCIES = src/libckptfs.map
pkginclude_HEADERS = src/include/ckptfs/ckptfs.h src/include/ckptfs/ioctl.h
pkgconfig_DATA = src/ckptfs.pc

bin_PROGRAMS = ckptfs
ckptfs_SOURCES =
ckptfs_CPPFLAGS = $(AM_CPPFLAGS) $(FUSE_CFLAGS)
ckptfs_LDADD = libcore.la $(FUSE_LIBS)

noinst_PROGRAMS =
check_PROGRAMS =
check_LTLIBRARIES =
TESTS =
CLEANFILES =
EXTRA_DIST = CHANGELOG.md src/libckptfs.map tests/conftest.py tests/support.py tests/client \
	tests/corpus tests/remote

include tests/unit/Makefile.inc
include src/base/Makefile.inc
include src/codec/Makefile.inc
include src/store/Makefile.inc
include src/store/net/Makefile.inc
include src/catalog/Makefile.inc
include src/parse/Makefile.inc
include src/format/Makefile.inc
include src/format/dcp/Makefile.inc
include src/format/deepspeed/Makefile.inc
include src/format/pack/Makefile.inc
include src/format/safetensors/Makefile.inc
include src/format/torch/Makefile.inc
include src/recipe/Makefile.inc
include src/plan/Makefile.inc
include src/gpu/Makefile.inc
include src/sink/Makefile.inc
include src/engine/Makefile.inc
include src/write/Makefile.inc
include src/analyze/Makefile.inc
include src/view/Makefile.inc
include src/client/Makefile.inc
include src/fs/Makefile.inc
include src/cli/Makefile.inc
include src/bench/Makefile.inc
include src/python/Makefile.inc
include mount-helpers/Makefile.inc
include examples/Makefile.inc
include docs/Makefile.inc
include scripts/Makefile.inc
include tests/gpu/Makefile.inc
include tests/fuzz/Makefile.inc
include tests/bench/Makefile.inc
