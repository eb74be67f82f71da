"""Usage: torchrun --nproc-per-node N torchtitan05.py MODEL_TYPE [tied], in the case's folder."""

import importlib
import sys
import types

import cases
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common import ComplexRoPE
from torchtitan.models.common.rope import CosSinRoPE


def attend(q, k, v, *_, **__):
    """The same sum as FlexAttention, which needs a compiler."""
    q, k, v = (it.transpose(-3, -2) for it in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, is_causal=True, enable_gqa=True).transpose(-3, -2)


def grouped_mm(rows, weights, offs):
    """In full precision, and for any size."""
    parts = rows.tensor_split(offs[:-1].long())
    return torch.cat([part @ weight for part, weight in zip(parts, weights, strict=True)])


torch._grouped_mm, torch.Tensor.bfloat16 = grouped_mm, lambda tensor: tensor

# These models do not use two layers that need GPU kernels to be imported.
for module, name in ("attention.gdn", "GDN"), ("dist_moe", "DistMoeRoutedExperts"):
    unused = type(name, (), {"Config": type("Config", (), {})})
    sys.modules[f"torchtitan.models.common.{module}"] = types.SimpleNamespace(**{name: unused})

kind, tied = sys.argv[1], "tied" in sys.argv
dist.init_process_group("gloo")
family = "llama3" if kind == "llama" else "qwen3"
flavors = importlib.import_module(f"torchtitan.models.{family}.flavors")
config = flavors._debugmodel("flex", seq_len=16, parallelism=ParallelismConfig())
config.dim = config.tok_embeddings.embedding_dim = cases.HIDDEN
config.norm.normalized_shape = config.lm_head.in_features = cases.HIDDEN
config.vocab_size = config.tok_embeddings.num_embeddings = config.lm_head.out_features = cases.VOCAB
config.enable_weight_tying = tied
rope, head_dim = ComplexRoPE if kind == "llama" else CosSinRoPE, cases.HEAD_DIM[kind]
layers = {
    "n_layers": cases.LAYERS,
    "dim": cases.HIDDEN,
    "n_heads": cases.HEADS,
    "n_kv_heads": cases.GROUPS,
    "attn_backend": "flex",
    "enable_sp": False,
    "rope": rope.Config(dim=head_dim, max_context_length=16, theta=cases.THETA),
}
if kind == "llama":
    config.layers = flavors._build_llama3_layers(**layers, hidden_dim=cases.FFN)
elif kind == "qwen3":
    config.layers = flavors._build_qwen3_layers(**layers, head_dim=head_dim, hidden_dim=cases.FFN)
else:
    experts = {"moe_hidden_dim": cases.FFN, "num_experts": cases.EXPERTS, "top_k": 2}
    config.layers = flavors._build_qwen3_moe_layers(
        **layers, **experts, head_dim=head_dim, enable_ep=False
    )
model = config.build().eval()
cases.randomize(model)
for layer in model.layers.values():
    layer.attention.inner_attention.forward = attend
with torch.no_grad():
    logits = model(cases.TOKENS, torch.arange(len(cases.TOKENS)))
weights = model.state_dict_adapter_cls(config, None).to_hf(model.state_dict())
cases.describe(kind, logits, weights, rms_norm_eps=config.norm.eps, tie_word_embeddings=tied)

fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
manager = CheckpointManager(
    CheckpointManager.Config(folder=".", interval=1, keep_latest_k=0),
    model_parts=[model],
    optimizers={},
    lr_schedulers={},
    ema=None,
    extra_states={"train_state": {"step": 1}},
    sd_adapter=None,
)
manager.save(1)
manager.close()
dist.destroy_process_group()
