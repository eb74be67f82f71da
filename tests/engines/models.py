"""Tiny models with random weights, as save_pretrained lays them out."""

import json
import re
import shutil
from pathlib import Path

RECIPES = Path(__file__).parent.parent / "recipes/fixtures"
ZERO3 = Path(__file__).parent.parent / "deepspeed/fixtures/trainer-z3-w2"
TITAN = ["titan02-qwen3-moe", "titan05-llama", "titan05-qwen3-moe", "titan05-qwen3-tied"]

TOKENS = {"vocab_size": 1000, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DENSE = TOKENS | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
ROUTED = DENSE | {"head_dim": 128, "num_experts_per_tok": 2}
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
SPEECH = TOKENS | {"d_model": 128, "decoder_start_token_id": 3, "max_source_positions": 64}
for side in "encoder", "decoder":
    SPEECH |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 256}
VISION = {"depth": 2, "embed_dim": 128, "num_heads": 2, "hidden_size": 256, "in_chans": 3}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}

# The class in transformers, and its config.
PLAIN = {
    "qwen3-moe": ("Qwen3MoeForCausalLM", ROUTED | {"moe_intermediate_size": 256, "num_experts": 8}),
    "llama": ("LlamaForCausalLM", DENSE | {"head_dim": 128}),
    "qwen2-tied": ("Qwen2ForCausalLM", DENSE | {"tie_word_embeddings": True}),
    "gemma2": ("Gemma2ForCausalLM", DENSE | {"head_dim": 64, "hidden_act": "gelu_pytorch_tanh"}),
    "phi3": ("Phi3ForCausalLM", DENSE),
    "gpt2": ("GPT2LMHeadModel", TOKENS | {"n_embd": 256, "n_layer": 2, "n_head": 4}),
    "neox": ("GPTNeoXForCausalLM", DENSE),
    "opt": ("OPTForCausalLM", DENSE | {"ffn_dim": 512}),
    "mixtral": ("MixtralForCausalLM", ROUTED | {"num_local_experts": 4}),
    "gpt-oss": ("GptOssForCausalLM", ROUTED | {"num_local_experts": 4}),
    "granite-moe": ("GraniteMoeForCausalLM", ROUTED | {"num_local_experts": 4}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", LATENT),
    "mamba2": ("Mamba2ForCausalLM", STATE | {"num_heads": 8, "head_dim": 64, "n_groups": 2}),
    "qwen3-next": ("Qwen3NextForCausalLM", HYBRID),
    "whisper": ("WhisperForConditionalGeneration", SPEECH),
    "bert": ("BertModel", DENSE | {"position_embedding_type": "absolute"}),
    "qwen2-vl": (
        "Qwen2VLForConditionalGeneration",
        {
            "text_config": DENSE | {"rope_parameters": MROPE},
            "vision_config": VISION,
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


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def as_dcp(model, folder):
    """Saves a model as a trainer would, with its config and tokenizer beside the weights."""
    import torch.distributed.checkpoint
    from safetensors.torch import load_file

    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(model / "model.safetensors")
    torch.distributed.checkpoint.save(tensors, checkpoint_id=folder, no_dist=True)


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
    # SGLang wants the first as published models have it, and its CPU runner would add the others.
    heads = {f"{key}_cpu": count for key, count in HYBRID.items() if key.startswith("linear_num")}
    configure(folder / "qwen3-next", full_attention_interval=4, **heads)
    save("llama-later", *PLAIN["llama"], max_shard_size="1MB")
    stepped = shutil.copytree(folder / "llama", folder / "llama-stepped") / "model.safetensors"
    tensors = {key: it.clone() for key, it in load_file(stepped).items()}
    for tensor in tensors.values():
        tensor.view(torch.int16).view(-1)[::47] += 1
    save_file(tensors, stepped, {"format": "pt"})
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
        configure(path, quantization_config=SCHEMES[scheme])
    path = shutil.copytree(folder / "llama", folder / "llama-bin")
    torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
    (path / "model.safetensors").unlink()
    as_dcp(folder / "llama", folder / "llama-dcp")
    # The config says that the head is tied, but there is one of its own.
    path = shutil.copytree(folder / "llama", folder / "llama-mistied")
    configure(path, tie_word_embeddings=True)
    # Without an index, engines load every file, and the last of a name stands.
    path = shutil.copytree(folder / "llama", folder / "llama-patched")
    save_file({"model.norm.weight": torch.rand(256)}, path / "patch.safetensors")
    # Real steps, beside the folders that the trainer's own converter makes of them.
    for name in TITAN:
        (folder / f"{name}-step").symlink_to(RECIPES / name / "step-1")
        (folder / f"{name}-assets").symlink_to(RECIPES / name / "assets")
        path = shutil.copytree(RECIPES / name / "assets", folder / name)
        shutil.copy(RECIPES / name / "expected.safetensors", path / "model.safetensors")
    (folder / "zero3-step").symlink_to(step := ZERO3 / "run/checkpoint-2")
    (path := folder / "zero3").mkdir()
    shutil.copy(step / "config.json", path)
    shutil.copy(ZERO3 / "expected.safetensors", path / "model.safetensors")
