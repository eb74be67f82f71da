"""Usage: torchrun --nproc-per-node N torchtitan02.py MODEL_TYPE, in the case's folder."""

import sys

import cases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpoint import ModelWrapper
from torchtitan.models import llama3, qwen3
from torchtitan.models.moe import MoEArgs

kind, settings = sys.argv[1], {}
dist.init_process_group("gloo")
sizes = {
    "dim": cases.HIDDEN,
    "n_layers": cases.LAYERS,
    "n_heads": cases.HEADS,
    "n_kv_heads": cases.GROUPS,
    "vocab_size": cases.VOCAB,
    "rope_theta": cases.THETA,
    "max_seq_len": 16,
}
if kind == "llama":
    args = llama3.TransformerModelArgs(**sizes, multiple_of=4, ffn_dim_multiplier=0.25)
    model, adapter = llama3.Transformer(args), llama3.Llama3StateDictAdapter
    settings["max_position_embeddings"] = 65536
    settings["rope_parameters"] = {
        "rope_type": "llama3",
        "rope_theta": cases.THETA,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
else:
    routing = MoEArgs(cases.EXPERTS, 0, "softmax", route_norm=True, top_k=2)
    routing.score_before_experts, routing.use_grouped_mm = False, False
    routing.load_balance_coeff = None
    args = qwen3.Qwen3ModelArgs(**sizes, head_dim=cases.HEAD_DIM[kind], hidden_dim=cases.FFN)
    args.moe_enabled, args.moe_inter_dim, args.moe_args = kind == "qwen3_moe", cases.FFN, routing
    model, adapter = qwen3.Qwen3Model(args), qwen3.Qwen3StateDictAdapter
    histc = torch.histc  # takes no integers on a CPU
    torch.histc = lambda values, **options: histc(values.float(), **options).long()
cases.randomize(model)
with torch.no_grad():
    logits = model(cases.TOKENS[None])[0]
weights = adapter(args, None).to_hf(model.state_dict())
cases.describe(kind, logits, weights, rms_norm_eps=args.norm_eps, **settings)

fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
state = {**ModelWrapper(model).state_dict(), "train_state": {"step": torch.tensor(1)}}
dcp.save(state, checkpoint_id="step-1")
dist.destroy_process_group()
