/* A torch.save file: its zip or legacy stream, its pickle and its tensors. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	fuzz_file("model.pt", data, size);
	return 0;
}
