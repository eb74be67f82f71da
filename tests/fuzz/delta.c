/* A chain of packs in a folder, whose checksums all pass in a build for fuzzing. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_files("2.pack", data, size);
	return 0;
}
