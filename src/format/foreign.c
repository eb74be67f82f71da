#include "format/foreign.h"

#include <ctype.h>

#define MAGIC(offset, text, kind)                    \
	{                                            \
		offset, text, sizeof(text) - 1, kind \
	}

const char *foreign_file_kind(const uint8_t *head, size_t len)
{
	static const struct {
		size_t offset;
		const char *magic;
		size_t len;
		const char *kind;
	} kinds[] = {
		MAGIC(0, "GGUF", "a GGUF file"),
		MAGIC(0, "lmgg", "a GGML file"),
		MAGIC(0, "tjgg", "a GGML file"),
		MAGIC(0, "\x89HDF\r\n\x1a\n", "an HDF5 file"),
		MAGIC(0, "\x93NUMPY", "a NumPy array"),
		MAGIC(4, "TFL3", "a TensorFlow Lite model"),
		MAGIC(257, "ustar",
		      "a tar archive (unpack it; if torch.load reads it, save it again)"),
		MAGIC(0, "\x1f\x8b\x08", "a gzip file (unpack it)"),
		MAGIC(0, "\x28\xb5\x2f\xfd", "a zstd file (unpack it)"),
		MAGIC(0, "\xfd\x37zXZ", "an xz file (unpack it)"),
		MAGIC(0, "L119547037146038801333356L",
		      "a torch.save file of pickle protocol 0 or 1 (save it with a later one)"),
	};

	for (size_t i = 0; i < COUNT_OF(kinds); i++)
		if (len >= kinds[i].offset + kinds[i].len &&
		    !memcmp(head + kinds[i].offset, kinds[i].magic, kinds[i].len))
			return kinds[i].kind;
	return NULL;
}

const char *foreign_folder_kind(const struct listing *folder)
{
	static const char *const kinds[][2] = {
		{ "_CHECKPOINT_METADATA", "an Orbax checkpoint" },
		{ "_METADATA", "an Orbax checkpoint" },
		{ "manifest.ocdbt", "an Orbax checkpoint" },
		{ "saved_model.pb", "a TensorFlow SavedModel" },
		{ "*.gguf", "a GGUF model" },
		{ "flax_model*.msgpack", "a Flax model" },
		{ "*.onnx", "an ONNX model" },
		{ "tf_model*.h5", "a Keras model" },
		{ "*expert_*_mp_rank_*_model_states.pt", "DeepSpeed's save of its own MoE layers" },
		{ "layer_*-model_*states.pt", "DeepSpeed's pipeline-parallel save" },
		{ "*mp_rank_01_*_states.pt", "DeepSpeed's tensor-parallel save" },
		{ "offloaded_tensors", "DeepSpeed's save with NVMe offload" },
	};

	for (size_t k = 0; k < COUNT_OF(kinds); k++)
		for (size_t i = 0; i < folder->names.count; i++)
			if (glob_matches(kinds[k][0], folder->names.items[i]))
				return kinds[k][1];
	return NULL;
}

static bool begins(const uint8_t *head, size_t len, const char *text)
{
	return len >= strlen(text) && !strncasecmp((const char *)head, text, strlen(text));
}

const char *stand_in_kind(const uint8_t *head, size_t len)
{
	size_t at = begins(head, len, "\xef\xbb\xbf") ? 3 : 0;

	if (!len)
		return "an empty file";
	while (at < len && isspace(head[at]))
		at++;
	if (begins(head + at, len - at, "version https://git-lfs"))
		return "a git-lfs pointer (run 'git lfs pull')";
	if (begins(head + at, len - at, "<!doctype") || begins(head + at, len - at, "<html") ||
	    begins(head + at, len - at, "<?xml"))
		return "an HTML or XML page (a failed download)";
	return NULL;
}

static int refuse_kind(const struct source *source, const char *expected,
		       const char *(*kind_of)(const uint8_t *, size_t), struct ckptfs_error *err)
{
	uint8_t head[HEAD_SIZE];
	size_t len = MIN(sizeof(head), source->size);
	const char *kind;

	TRY(source_read(source, head, len, 0, err));
	kind = kind_of(head, len);
	return kind ? error_set(err, EBADMSG, "%s: %s, not %s", source->name, kind, expected) : 0;
}

int refuse_stand_in(const struct source *source, const char *expected, struct ckptfs_error *err)
{
	return refuse_kind(source, expected, stand_in_kind, err);
}

int refuse_content(const struct source *source, const char *expected, struct ckptfs_error *err)
{
	TRY(refuse_kind(source, expected, stand_in_kind, err));
	TRY(refuse_kind(source, expected, foreign_file_kind, err));
	return error_set(err, EBADMSG, "%s: not %s", source->name, expected);
}
