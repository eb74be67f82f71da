EXTRA_DIST += tests/fuzz/run tests/fuzz/seed_pickles.py tests/fuzz/replies

if FUZZERS
noinst_PROGRAMS += tests/fuzz/changes tests/fuzz/delta \
	tests/fuzz/folder tests/fuzz/frame tests/fuzz/pack tests/fuzz/pickle tests/fuzz/reply \
	tests/fuzz/zip
endif

tests_fuzz_changes_SOURCES = tests/fuzz/changes.c
tests_fuzz_delta_SOURCES = tests/fuzz/delta.c tests/fuzz/fuzz.c
tests_fuzz_folder_SOURCES = tests/fuzz/folder.c tests/fuzz/fuzz.c tests/fuzz/fuzz.h
tests_fuzz_frame_SOURCES = tests/fuzz/frame.c
tests_fuzz_pack_SOURCES = tests/fuzz/pack.c tests/fuzz/fuzz.c
tests_fuzz_pickle_SOURCES = tests/fuzz/pickle.c
tests_fuzz_reply_SOURCES = tests/fuzz/reply.c
tests_fuzz_zip_SOURCES = tests/fuzz/zip.c tests/fuzz/fuzz.c

tests_fuzz_changes_LDADD = libcore.la
tests_fuzz_delta_LDADD = libcore.la
tests_fuzz_folder_LDADD = libcore.la
tests_fuzz_frame_LDADD = libcore.la
tests_fuzz_pack_LDADD = libcore.la
tests_fuzz_pickle_LDADD = libcore.la
tests_fuzz_reply_LDADD = libcore.la
tests_fuzz_zip_LDADD = libcore.la

tests_fuzz_changes_LDFLAGS = -Xcompiler -fsanitize=fuzzer
tests_fuzz_delta_LDFLAGS = -Xcompiler -fsanitize=fuzzer
tests_fuzz_folder_LDFLAGS = -Xcompiler -fsanitize=fuzzer
tests_fuzz_frame_LDFLAGS = -Xcompiler -fsanitize=fuzzer
tests_fuzz_pack_LDFLAGS = -Xcompiler -fsanitize=fuzzer
tests_fuzz_pickle_LDFLAGS = -Xcompiler -fsanitize=fuzzer
tests_fuzz_reply_LDFLAGS = -Xcompiler -fsanitize=fuzzer
tests_fuzz_zip_LDFLAGS = -Xcompiler -fsanitize=fuzzer
