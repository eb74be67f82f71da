#!/usr/bin/env python3
"""Trainers' checkpoints as Hugging Face models, beside converting them.

One row exports a ZeRO-3 step of 8 ranks, beside DeepSpeed's zero_to_fp32.py if that is installed.
Another loads a torchtitan step of 4 ranks onto a GPU, or into host memory if there is none, beside
the same model as safetensors, and beside converting it first with dcp.load and save_file.

The model has the layers of Llama-3-8B, with random weights, and every source is warm. The ZeRO-3
files are written here in DeepSpeed's layout, without Adam's moments, which neither side reads.
"""

import functools
import importlib.util
import json
import os
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, Shard

import ckptfs  # isort: skip (common puts it on the path)

ZERO_RANKS, TITAN_RANKS, HEADS, GROUPS = 8, 4, 32, 8
ON_CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "TQDM_DISABLE": "1"}
TITAN_NAMES = {
    "model.embed_tokens": "tok_embeddings",
    "model.": "",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{it}_proj": f"attention.w{it}" for it in "qkvo"},
    **{f"mlp.{it}_proj": f"feed_forward.w{n}" for n, it in enumerate(["gate", "down", "up"], 1)},
}

# What the script does. It tells how long the conversion alone takes, without starting Python.
PEER = """
import sys, time
import safetensors.torch
from huggingface_hub import split_torch_state_dict_into_shards
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict as convert
start = time.perf_counter()
convert(*sys.argv[1:], safe_serialization=True)
print(time.perf_counter() - start)
"""


def make_weights(folder, tiny, layers):
    """Each tensor is a window of one random vector, which takes no time to make."""
    width, layers = (128, 2) if tiny else (4096, layers)
    ffn, vocab, keys = 7 * width // 2, 125 * width // 16, width // HEADS * GROUPS
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": ffn,
        "vocab_size": vocab,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": GROUPS,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    layer = {
        "input_layernorm": (width,),
        **{f"self_attn.{it}_proj": (keys if it in "kv" else width, width) for it in "qkvo"},
        "post_attention_layernorm": (width,),
        **{f"mlp.{it}_proj": (ffn, width) for it in ("gate", "up")},
        "mlp.down_proj": (width, ffn),
    }
    shapes = {"model.embed_tokens": (vocab, width)}
    shapes |= {f"model.layers.{n}.{k}": it for n in range(layers) for k, it in layer.items()}
    shapes |= {"model.norm": (width,), "lm_head": (vocab, width)}
    noise = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    noise = noise.repeat(vocab * width // len(noise) + 2)
    return {
        f"{name}.weight": noise[at : at + torch.Size(shape).numel()].view(shape)
        for at, (name, shape) in enumerate(shapes.items())
    }


def check(found, weights):
    same = (torch.equal(it, weights[name].to(it.device)) for name, it in found.items())
    if found.keys() != weights.keys() or not all(same):
        raise SystemExit("wrong bytes")


def load_folder(folder):
    return {k: it for file in folder.glob("*.safetensors") for k, it in load_file(file).items()}


def save_zero_rank(rank, weights, step):
    model = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in weights},
        "buffer_names": [],
        "param_shapes": [{name: it.shape for name, it in weights.items()}],
        "shared_params": {},
    }
    flat = torch.cat([it.flatten().chunk(ZERO_RANKS)[rank] for it in weights.values()])
    zero = {"zero_stage": 3, "partition_count": ZERO_RANKS, "fp32_flat_groups": [flat]}
    name = f"zero_pp_rank_{rank}_mp_rank_00"
    torch.save(model, step / f"{name}_model_states.pt")
    torch.save({"optimizer_state_dict": zero}, step / f"bf16_{name}_optim_states.pt")


def run_counted(command, **options):
    """Also gives the command's CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    timed = common.run_timed(command, **options)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return timed, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def zero3(bench):
    run, out = bench.folder / "zero", bench.folder / "out"
    weights = make_weights(run, bench.tiny, layers=2)
    (run / "global_step1").mkdir()
    (run / "latest").write_text("global_step1")
    save = functools.partial(save_zero_rank, weights=weights, step=run / "global_step1")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(save, range(ZERO_RANKS)))
    os.sync()

    def convert(who, command, repeat):
        runs, syncs = [], []
        for _ in range(repeat):
            timed, cpu = run_counted(command, env=os.environ | ON_CPU)
            runs.append(timed)
            syncs.append(timed.seconds + common.call_timed(os.sync).seconds)
            check(load_folder(out), weights)
            shutil.rmtree(out)
        seconds = bench.record(
            "zero3-export", who, runs, cpu_seconds=cpu, size_bytes=common.size_of(run)
        )
        return seconds, bench.record("zero3-export", "... until synced", syncs), runs

    ours, _, runs = convert("ckptfs export", [common.CKPTFS, "export", run, out], bench.repeat)
    peak = max(it.peak_bytes for it in runs) / common.MIB
    bench.judge("zero3-export", "peak memory", peak, at_most=512, unit="MiB")
    if not importlib.util.find_spec("deepspeed").origin:  # tests/deepspeed is found too
        bench.failed("zero3-export", "zero_to_fp32.py", "DeepSpeed is not installed")
        return
    command = [sys.executable, "-c", PEER, run, out]
    theirs, synced, runs = convert("zero_to_fp32.py", command, 1)
    alone = bench.record(
        "zero3-export", "... its conversion alone", [float(r.output.split()[-1]) for r in runs]
    )
    bench.judge("zero3-export", "speed beside zero_to_fp32.py", theirs / ours, at_least=5)
    bench.judge(
        "zero3-export", "... beside its conversion and a sync", (alone + synced - theirs) / ours
    )


def titan_name(name):
    for ours, theirs in TITAN_NAMES.items():
        name = name.replace(ours, theirs)
    return name


def swap_rotary(name, tensor, to_pairs):
    """torchtitan has each head's rotating rows side by side, and transformers in two halves."""
    heads = HEADS if "q_proj" in name else GROUPS if "k_proj" in name else 0
    if not heads:
        return tensor
    inner = (2, -1) if to_pairs else (-1, 2)
    return tensor.view(heads, *inner, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)


def save_titan_rank(rank, weights, step):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{step}.store", rank=rank, world_size=TITAN_RANKS)
    mesh = dist.device_mesh.DeviceMesh("cpu", list(range(TITAN_RANKS)))
    shards = {}
    for name, tensor in weights.items():
        part = swap_rotary(name, tensor, True).chunk(TITAN_RANKS)[rank].bfloat16()
        shards[titan_name(name)] = DTensor.from_local(part, mesh, [Shard(0)])
    dcp.save(shards, storage_writer=dcp.FileSystemWriter(step, sync_files=False))
    dist.destroy_process_group()


def convert_titan(step, out, weights):
    state = {titan_name(name): torch.empty_like(it, device="cpu") for name, it in weights.items()}
    dcp.load(state, checkpoint_id=step, no_dist=True)
    out.mkdir()
    model = {name: swap_rotary(name, state[titan_name(name)], False) for name in weights}
    save_file(model, out / "model.safetensors")


def titan(bench):
    step, out = bench.folder / "titan/step-1", bench.folder / "converted"
    weights = make_weights(step.parent, bench.tiny, layers=5)
    torch.multiprocessing.start_processes(
        save_titan_rank, (weights, step), TITAN_RANKS, start_method="fork"
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = {name: it.to(device).bfloat16() for name, it in weights.items()}
    converting = common.call_timed(lambda: convert_titan(step, out, weights)).seconds
    targets = {name: torch.empty_like(it) for name, it in weights.items()}

    def load(source, **options):
        for it in targets.values():
            it.zero_()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds = common.call_timed(lambda: ckptfs.load_into(targets, source, **options)).seconds
        check(targets, weights)
        return seconds

    # In turns, so that both meet the same writeback. The first turn makes the GPU's context.
    turns = [(load(out), load(step, recipe="auto")) for _ in range(2 * bench.repeat + 4)][1:]
    size = sum(it.nbytes for it in weights.values())
    plain = bench.record(
        "torchtitan-load", f"safetensors onto {device}", [t[0] for t in turns], size_bytes=size
    )
    ours = bench.record("torchtitan-load", "torchtitan's step", [t[1] for t in turns])
    bench.record("torchtitan-load", "converting first, not synced", [converting])
    bench.judge("torchtitan-load", "speed beside safetensors", plain / ours, at_least=0.85)
    bench.judge(
        "torchtitan-load", "speed beside converting first", (converting + plain) / ours, at_least=20
    )
    for folder in step.parent, out:
        shutil.rmtree(folder)


if __name__ == "__main__":
    with common.benchmark(__doc__) as bench:
        titan(bench)
        zero3(bench)
