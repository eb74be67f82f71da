/* A bare pickle, read and written as text and as a blob. */
#include "format/torch/blob.h"
#include "format/torch/dtensor.h"
#include "format/torch/text.h"
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct source source = source_of_memory("input", data, size);
	CLEANUP(pickle_free) struct pickle pickle = { 0 };
	CLEANUP(buf_free) struct buf text = { 0 }, blob = { 0 };
	struct allowance allowance = { (int64_t)MIB };
	struct ckptfs_error err;
	CLEANUP(blob_writer_free)
	struct blob_writer blobs = { .pickle = &pickle, .allowance = allowance, .err = &err };
	struct torch_tensor local;
	struct dtensor part;

	if (pickle_read(&pickle, &source, 0, size, &err))
		return 0;
	if (pickle_describe(&pickle, pickle.root, &allowance, &text, &err) != VALUE_JSON)
		blob_write(&blobs, pickle.root, &blob);
	dtensor_decode(&pickle, pickle.root, &part, &local, &err);
	return 0;
}
