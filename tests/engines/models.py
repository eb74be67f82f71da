"""Writes tiny models with random weights, as save_pretrained lays them out: models.py FOLDER"""

import json
import re
import shutil
import sys
from pathlib import Path

TOKENS = {"vocab_size": 1000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DENSE = TOKENS | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
ROUTED = DENSE | {"head_dim": 64, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LATENT = DENSE | {
    "rope_parameters": YARN | {"rope_theta": 1e4, "beta_fast": 32.0, "beta_slow": 1.0},
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
}
HYBRID = ROUTED | {
    "num_hidden_layers": 4,
    "num_experts": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
STATE = TOKENS | {"hidden_size": 256, "num_hidden_layers": 2, "state_size": 16}
CLIP = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
CLIP |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}

# The class in transformers, and its config.
PLAIN = {
    "qwen3-moe": ("Qwen3MoeForCausalLM", ROUTED | {"moe_intermediate_size": 256, "num_experts": 8}),
    "llama": ("LlamaForCausalLM", DENSE),
    "qwen2-tied": ("Qwen2ForCausalLM", DENSE | {"tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", DENSE | {"head_dim": 64}),
    "phi3": ("Phi3ForCausalLM", DENSE),
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 256, "n_layer": 2, "n_head": 4}),
    "neox": ("GPTNeoXForCausalLM", DENSE),
    "opt": ("OPTForCausalLM", DENSE | {"ffn_dim": 512}),
    "mixtral": ("MixtralForCausalLM", ROUTED | {"num_local_experts": 4}),
    "gpt-oss": ("GptOssForCausalLM", ROUTED | {"num_local_experts": 4}),
    "granite-moe": ("GraniteMoeForCausalLM", ROUTED | {"num_local_experts": 4}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", LATENT),
    "mamba": ("MambaForCausalLM", STATE),
    "mamba2": ("Mamba2ForCausalLM", STATE | {"num_heads": 8, "head_dim": 64, "n_groups": 2}),
    "qwen3-next": ("Qwen3NextForCausalLM", HYBRID),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": DENSE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
            "vision_config": CLIP | {"model_type": "clip_vision_model"},
            "image_token_index": 5,
        },
    ),
    "qwen2-vl": (
        "Qwen2VLForConditionalGeneration",
        {
            "text_config": DENSE | {"rope_parameters": MROPE},
            "vision_config": {"depth": 2, "embed_dim": 128, "num_heads": 2, "hidden_size": 256},
        },
    ),
}
FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
SCHEMES = {
    "fp8": FP8,
    "fp8-block": FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
}
QUANTIZED = [
    "llama+fp8",
    "llama+fp8-block",
    "llama+gptq",
    "qwen3-moe+fp8",
    "qwen3-moe+fp8-block",
    "deepseek-v3+fp8-block",
]


def quantize(scheme, weight):
    """Tensors of the right types and shapes. Their values need not make a useful model."""
    import torch

    rows, columns = weight.shape
    if scheme == "gptq":
        return {
            "qweight": torch.randint(1 << 31, (columns // 8, rows), dtype=torch.int32),
            "qzeros": torch.randint(1 << 31, (columns // 128, rows // 8), dtype=torch.int32),
            "scales": torch.rand(columns // 128, rows).half(),
            "g_idx": (torch.arange(columns) // 128).int(),
        }
    coded = {"weight": (weight * 100).to(torch.float8_e4m3fn)}
    if scheme == "fp8":
        return coded | {"weight_scale": torch.rand(()), "input_scale": torch.tensor(0.5)}
    return coded | {"weight_scale_inv": torch.rand(-(-rows // 128), -(-columns // 128))}


def write(folder):
    import torch
    import transformers
    from safetensors.torch import load_file, save_file

    def save(name, kind, config, **options):
        cls = getattr(transformers, kind)
        model = cls(cls.config_class(**config)).to(torch.bfloat16)
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) * 0.02  # no two norms are alike
        model.save_pretrained(folder / name, **options)

    torch.manual_seed(0)
    for name, (kind, config) in PLAIN.items():
        save(name, kind, config)
    save("llama-later", *PLAIN["llama"], max_shard_size="1MB")
    for name in QUANTIZED:
        base, scheme = name.split("+")
        path, tensors = shutil.copytree(folder / base, folder / name), {}
        for key, tensor in load_file(path / "model.safetensors").items():
            if re.search(r"proj\w*\.weight$", key):
                stem = key.removesuffix("weight")
                tensors |= {stem + end: it for end, it in quantize(scheme, tensor).items()}
            else:
                tensors[key] = tensor
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
        config = json.loads((path / "config.json").read_text())
        config["quantization_config"] = SCHEMES[scheme]
        (path / "config.json").write_text(json.dumps(config))
    path = shutil.copytree(folder / "llama", folder / "llama-bin")
    torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
    (path / "model.safetensors").unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
