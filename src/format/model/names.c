/* tests/formats/test_model_files.py holds these names to the installed libraries. */
#include "format/model/names.h"

/* clang-format off */
const char *const model_files[] = {
	/* Models */
	CONFIG_NAME, ADAPTER_CONFIG_NAME, "generation_config.json",
	"custom_generate/generate.py", "custom_generate/requirements.txt",
	/* What single architectures keep apart */
	"attention_mask.safetensors", "calibration.json", "decision_config.json",
	"head.safetensors", "judge_config.json", "readout.safetensors", "spk_dict.pt",
	/* Quantizers and Mistral's own layout, which inference engines read */
	"hf_quant_config.json", "params.json", "quant_config.json", "quantization_config.json",
	"quantize_config.json",
	/* Processors */
	"alphabet.json", "audio_tokenizer_config.json", "preprocessor_config.json",
	"processor_config.json", "speaker_embeddings_path.json", "video_preprocessor_config.json",
	/* Tokenizers */
	"added_tokens.json", "chat_template.jinja", "chat_template.json", "special_tokens_map.json",
	"tokenizer.json", "tokenizer_config.json",
	/* Their vocabularies */
	"bpe.codes", "byte_maps.json", "dict.txt", "emoji.json", "entity_vocab.json", "merges.txt",
	"normalizer.json", "prophetnet.tokenizer", "sentencepiece.bpe.model", "sentencepiece.model",
	"source.spm", "spiece.model", "spm.model", "spm_char.model", "target.spm",
	"target_vocab.json", "tekken.json", "tiktoken.model", "tokenizer.model",
	"tokenizer.model.v1", "tokenizer.model.v2", "tokenizer.model.v3", "tokenizer.model.v7",
	"tokenizer.model.v7m1", "vocab-src.json", "vocab-tgt.json", "vocab.json", "vocab.txt",
	"word_pronunciation.json", "word_shape.json",
	/* sentence-transformers and its modules */
	"cnn_config.json", "config_sentence_transformers.json", "idf.json", "lstm_config.json",
	"modules.json", "phrasetokenizer_config.json", "router_config.json",
	"sentence_albert_config.json", "sentence_bert_config.json",
	"sentence_camembert_config.json", "sentence_distilbert_config.json",
	"sentence_roberta_config.json", "sentence_xlm-roberta_config.json",
	"sentence_xlnet_config.json", "whitespacetokenizer_config.json",
	"wordembedding_config.json",
	NULL,
};

const char *const tokenizer_folders[] = {
	"alignment_tokenizer", "bpe_tokenizer", "char_tokenizer", "decoder_tokenizer",
	"generator_tokenizer", "protein_tokenizer", "qformer_tokenizer",
	"question_encoder_tokenizer", "wp_tokenizer", NULL,
};
/* clang-format on */

const char *const model_signs[] = { CONFIG_NAME, ADAPTER_CONFIG_NAME, "tokenizer_config.json",
				    NULL };

const struct name_set model_file_sets[] = {
	{ "additional_chat_templates", "*.jinja" },
	{ "language_model", "attrs.json" }, /* this and the next are a speech decoder's */
	{ "language_model", "unigrams.txt" },
	{ "language_model", "*.arpa" },
	{ "language_model", "*.binary" },
	{ "language_model", "*gram*.bin" },
	{ 0 },
};

const char *const model_weights[] = { "model.safetensors", "diffusion_pytorch_model.safetensors",
				      "pytorch_model.bin", "diffusion_pytorch_model.bin", NULL };
const char *const adapter_weights[] = { "adapter_model.safetensors", "adapter_model.bin", NULL };
const char *const module_weights[] = { "model.safetensors", "model.safetensors.index.json",
				       "pytorch_model.bin", "pytorch_model.bin.index.json", NULL };

bool is_config_name(const char *name)
{
	return !strcmp(name, CONFIG_NAME) || !strcmp(name, ADAPTER_CONFIG_NAME);
}

bool listing_has_config(const struct listing *folder)
{
	return listing_has(folder, CONFIG_NAME) || listing_has(folder, ADAPTER_CONFIG_NAME);
}
