/* A folder. Its seeds decide whether it explores DCP or safetensors and their index. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_folder(data, size);
	return 0;
}
