# A sanitizer's runtime calls into the shim before it is ready, so the shim is built without one.
# Its calls must be tail calls: LeakSanitizer excuses the dynamic linker only as a direct caller.
TEST_AIDS += tests/faults/shim.so
EXTRA_DIST += tests/faults/shim.c \
	tests/faults/attempts.py \
	tests/faults/conftest.py \
	tests/faults/inject.py \
	tests/faults/test_buckets.py \
	tests/faults/test_calls.py \
	tests/faults/test_conditions.py \
	tests/faults/test_malformed.py

noinst_PROGRAMS += tests/faults/bucketfs
tests_faults_bucketfs_SOURCES = tests/faults/bucketfs.c
tests_faults_bucketfs_CPPFLAGS = $(AM_CPPFLAGS) $(FUSE_CFLAGS)
tests_faults_bucketfs_LDADD = $(FUSE_LIBS)

tests/faults/shim.so: tests/faults/shim.c
	$(AM_V_CCLD)$(MKDIR_P) $(@D) && $(CC) $(AM_CPPFLAGS) $(CPPFLAGS) $(AM_CFLAGS) -O2 -g \
		-fvisibility=default -fPIC -shared -o $@ $<
