"""Trains tiny Llamas with the real DeepSpeed on a CPU, and saves them with the right answers.

usage: DS_ACCELERATOR=cpu python llama.py OUT [CASE...]
"""

import os
import sys
import tempfile
from pathlib import Path

import deepspeed
import torch
from deepspeed.checkpoint import ds_to_universal
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import safe_get_full_optimizer_state, zero_to_fp32
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"vocab_size": 19, "hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 1}
# The number of ranks, ZeRO's settings, and what else is particular.
CASES = {
    "z1-w1-frozen": (1, {"stage": 1}, {"frozen"}),
    "z1-w4-elastic": (4, {"stage": 1, "elastic_checkpoint": True}, {"bf16", "tied"}),
    "z2-w5-round-robin": (5, {"stage": 2, "round_robin_gradients": True}, {"groups", "frozen"}),
    "z2-w3-aligned": (3, {"stage": 2, "parameter_alignment": True}, {"bf16", "groups", "tied"}),
    "z3-w5-subgroups": (5, {"stage": 3, "sub_group_size": 40}, {"groups", "frozen", "tied"}),
    "z3-w1-sgd": (1, {"stage": 3}, {"bf16", "sgd"}),
    "z3-w3-universal": (3, {"stage": 3}, {"frozen", "tied", "universal"}),
    "z0-w2": (2, {"stage": 0}, set()),
    "refused-moe": (2, {"stage": 2}, {"moe"}),
    "refused-pipeline": (2, {"stage": 1}, {"pipeline"}),
    "refused-tensor-parallel": (2, {"stage": 1}, {"tensor-parallel"}),
}


def make_model(traits):
    if "pipeline" in traits:
        return deepspeed.PipelineModule([torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], 2)
    if "moe" in traits:
        return torch.nn.Sequential(torch.nn.Linear(2, 2), MoE(2, torch.nn.Linear(2, 2), 2, 2))
    tied = "tied" in traits
    config = LlamaConfig(
        **SIZES, num_attention_heads=2, initializer_range=0.3, tie_word_embeddings=tied
    )
    model = LlamaForCausalLM(config)
    model.model.layers[0].mlp.requires_grad_("frozen" not in traits)
    return model


def make_engine(model, zero, traits):
    live = [it for it in model.parameters() if it.requires_grad]
    groups = [{"params": live, "name": "all"}]
    if "groups" in traits:
        groups = [{"params": [it for it in live if it.dim() == dims]} for dims in (2, 1)]
    if "moe" in traits:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": "bf16" in traits},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero | {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
    }
    if "tensor-parallel" in traits:
        config["tensor_parallel"] = {"autotp_size": 2}
        config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
        return deepspeed.initialize(model=model, config=config)[0]
    if "sgd" in traits:
        optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(groups, lr=0.05)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def gather_moments(engine, traits):
    # ZeRO-1 and 2 link only the first group's moments to its parameters by themselves.
    if hasattr(engine.optimizer, "_hp_optimizer_states_linked"):
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    return {
        f"{name}.{key}": safe_get_full_optimizer_state(it, key).clone()
        for name, it in engine.module.named_parameters()
        for key in (["momentum_buffer"] if "sgd" in traits else ["exp_avg", "exp_avg_sq"])
        if it.requires_grad
    }


def train(rank, out, meeting):
    world, zero, traits = CASES[out.name]
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world))
    torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=world)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    torch.manual_seed(0)
    model = make_model(traits)
    engine = make_engine(model, zero, traits)
    if out.name.startswith("refused"):
        engine.save_checkpoint(out / "run")
        return
    torch.manual_seed(rank)
    for batch in torch.randint(SIZES["vocab_size"], (3, 1, 8)):
        engine.backward(engine(batch, labels=batch).loss)
        engine.step()
    # With round_robin_gradients, the engine looks for each parameter's moments in the wrong place.
    can_gather = zero["stage"] and "round_robin_gradients" not in zero
    moments = gather_moments(engine, traits) if can_gather else {}
    engine.save_checkpoint(out / "run", client_state={"epoch": 1})
    tokens = torch.arange(8)
    with torch.no_grad():
        logits = engine(tokens[None]).logits[0].float()
    if rank:
        return
    model.config.save_pretrained(out / "run")
    if zero["stage"]:
        weights = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(out / "run")
    if zero["stage"] == 1:  # where zero_to_fp32 leaves out what is frozen
        weights = model.state_dict() | weights
    if zero["stage"] == 0:
        weights = model.state_dict()
    save_file({k: it.detach().clone() for k, it in weights.items()}, out / "expected.safetensors")
    save_file({"tokens": tokens, "logits": logits}, out / "logits.safetensors")
    if moments:
        save_file(moments, out / "expected_optim.safetensors")


def make_universal(run):
    (step,) = run.glob("global_step*")
    sys.argv[1:] = [f"--input_folder={step}", f"--output_folder={step}_universal"]
    sys.argv += ["--num_extract_workers=1", "--num_merge_workers=1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
    for path in [*step.iterdir(), run / "latest"]:
        path.unlink()
    step.rmdir()


def main(top, *names):
    # Its shared-memory collectives would be compiled first, and gloo's give the same.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for name in names or CASES:
        out, (world, _, traits) = Path(top, name), CASES[name]
        with tempfile.TemporaryDirectory() as meeting:
            arguments = out, f"{meeting}/file"
            torch.multiprocessing.start_processes(train, arguments, world, start_method="fork")
        for script in out.glob("run/*.py"):
            script.unlink()
        if "universal" in traits:
            make_universal(out / "run")


if __name__ == "__main__":
    main(*sys.argv[1:])
