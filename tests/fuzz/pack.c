/* A pack, whose checksums all pass in a build for fuzzing. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_file("model.pack", data, size);
	return 0;
}
