"""Tiny random models of transformers and diffusers, and how two of them are compared."""

import json
import re

import torch
import transformers
from python.helpers import assert_same
from safetensors.torch import load_file, save_file

TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 8,
    "patch_size": 4,
}
# More than ten experts, so that the order of their names is not that of their numbers.
MOE = TEXT | {
    "head_dim": 8,
    "moe_intermediate_size": 16,
    "num_experts": 12,
    "num_experts_per_tok": 2,
}
MLA = TEXT | {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 4}
CAUSAL, MULTIMODAL = "AutoModelForCausalLM", "AutoModelForImageTextToText"

# For each model type, its Auto class and its config.
ARCHITECTURES = {
    "llama": (CAUSAL, TEXT),
    "gemma2": (CAUSAL, TEXT | {"head_dim": 8}),
    "phi3": (CAUSAL, TEXT),
    "gpt2": (CAUSAL, TEXT),
    "gpt_neox": (CAUSAL, TEXT),
    "mixtral": (CAUSAL, TEXT | {"num_local_experts": 4}),
    "qwen3_moe": (CAUSAL, MOE),
    "gpt_oss": (CAUSAL, TEXT | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "deepseek_v3": (CAUSAL, MLA),
    "mamba": (CAUSAL, TEXT),
    "mamba2": (CAUSAL, TEXT | {"num_heads": 8, "head_dim": 8, "n_groups": 2, "chunk_size": 4}),
    "llava": (MULTIMODAL, {"text_config": TEXT, "vision_config": VISION}),
    "qwen3_vl_moe": (
        MULTIMODAL,
        {
            "text_config": MOE | MROPE,
            "vision_config": QWEN_VISION | {"out_hidden_size": 32, "deepstack_visual_indexes": [0]},
        },
    ),
    "bert": ("AutoModelForMaskedLM", TEXT),
    "nomic_bert": ("AutoModel", TEXT | {"num_key_value_heads": 4, "head_dim": 8}),
    "t5": ("AutoModelForSeq2SeqLM", {"vocab_size": 96, "d_model": 32, "d_ff": 48, "num_layers": 1}),
    "vit": ("AutoModelForImageClassification", VISION),
    "resnet": ("AutoModelForImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1]}),
}


def auto_class(kind):
    return getattr(transformers, ARCHITECTURES[kind][0])


def shaken(model, seed):
    """Norms and biases start as constants, which a load that skipped them would match."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand(tensor.shape, generator=generator).to(tensor) / 20)
    return model.eval()


def tiny(kind, seed=0):
    config = transformers.AutoConfig.for_model(
        kind, **json.loads(json.dumps(ARCHITECTURES[kind][1]))
    )
    torch.manual_seed(seed)
    return shaken(auto_class(kind).from_config(config, dtype=torch.bfloat16), seed)


def quantize_to_fp8(folder):
    """Rewrites a saved model with FP8 weights that are scaled in blocks, as DeepSeek's are."""
    state = load_file(folder / "model.safetensors")
    for name in [name for name in state if re.search(r"_proj\.weight$", name)]:
        state[name + "_scale_inv"] = torch.rand([size // 8 for size in state[name].shape]) / 100
        state[name] = (state[name] * 100).to(torch.float8_e4m3fn)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    (folder / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def logits(model):
    tokens = torch.arange(3, 11, device=model.device)[None]
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(0, 1, 192).view(1, 3, 8, 8).to(model.device, model.dtype))[0]
    if model.config.is_encoder_decoder:
        return model(tokens, decoder_input_ids=tokens)[0]
    return model(tokens)[0]


def assert_same_weights(got, want):
    """In every bit, and in classes, devices, layout and ties."""

    def entries(model):
        listed = [*model.named_parameters(), *model.named_buffers()]
        return {
            name: (type(it), it.device, it.requires_grad, it.stride(), it) for name, it in listed
        }

    assert type(got) is type(want)
    assert_same(entries(got), entries(want))


def assert_same_model(got, want):
    assert_same_weights(got, want)
    assert not logits(want).isnan().any()
    assert_same(logits(got), logits(want))


def tiny_pipeline():
    import diffusers

    torch.manual_seed(0)
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(**TEXT))
    blocks = {"block_out_channels": [8], "layers_per_block": 1, "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D"],
        cross_attention_dim=32,
        attention_head_dim=2,
        **blocks,
    )
    return diffusers.StableDiffusionPipeline(
        vae=shaken(diffusers.AutoencoderKL(**blocks), 0),
        text_encoder=shaken(text, 0),
        tokenizer=None,
        unet=shaken(unet, 0),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
