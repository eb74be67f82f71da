"""What the generators share: one tiny model's sizes, and the files that describe a case."""

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

LAYERS, HIDDEN, HEADS, GROUPS, FFN, VOCAB, EXPERTS, THETA = 2, 16, 4, 2, 12, 30, 3, 10000.0
HEAD_DIM = {"llama": 4, "qwen3": 6, "qwen3_moe": 6}
TOKENS = torch.tensor([3, 29, 0, 17, 17, 8, 21, 5, 11, 26, 2, 14])


def randomize(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(1 if parameter.dim() == 1 else 0, 0.3)


def describe(model_type, logits, weights=None, **settings):
    """Writes the Hugging Face config, the trainer's own logits, and its own conversion."""
    if dist.get_rank():
        return
    if model_type == "qwen3_moe":
        routing = {"num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True}
        settings = {**routing, "moe_intermediate_size": FFN, **settings}
    settings.setdefault("rope_parameters", {"rope_type": "default", "rope_theta": THETA})
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        head_dim=HEAD_DIM[model_type],
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained("assets")
    save_file({"tokens": TOKENS, "logits": logits.contiguous()}, "logits.safetensors")
    if weights:
        save_file({k: v.contiguous().clone() for k, v in weights.items()}, "expected.safetensors")
