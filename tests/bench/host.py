"""Loading into CPU tensors from Python, warm, beside dcp.load and safetensors."""

import multiprocessing
import os
import sys
import warnings

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

sys.path.append(str(common.BUILD / "python"))
import ckptfs

RANKS = 4


def make_model(hidden, layers):
    shapes = {"embed": (8 * hidden, hidden)}
    for i in range(layers):
        shapes |= {f"{i}.{name}": (hidden, hidden) for name in "qkvo"}
        shapes |= {f"{i}.up": (3 * hidden, hidden), f"{i}.down": (hidden, 3 * hidden)}
        shapes[f"{i}.norm"] = (hidden,)
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def save_rank(rank, state, folder):
    """Rows are split, but for the columns of `o` and `down`, as in tensor parallel."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    shards = {
        name: distribute_tensor(
            tensor, mesh, [Shard(int(name.endswith((".o", ".down"))))], src_data_rank=None
        )
        for name, tensor in state.items()
    }
    dcp.save(shards, checkpoint_id=folder / "dcp")


def compare(bench, want, path, contenders):
    """Each contender fills the dict that it is given, or returns a new one. They take turns."""
    target = {name: torch.empty_like(tensor) for name, tensor in want.items()}
    runs = {who: [] for who in contenders}
    common.make_warm(path)
    for _ in range(bench.repeat):
        for who, load in contenders.items():
            for tensor in target.values():
                tensor.fill_(7)
            run = common.call_timed(lambda load=load: load(target))
            got = run.output if isinstance(run.output, dict) else target
            if not all(torch.equal(got[name], tensor) for name, tensor in want.items()):
                raise SystemExit(f"{who} loaded wrong bytes")
            runs[who].append(run.seconds)
    return {who: bench.record("host", who, seconds) for who, seconds in runs.items()}


def resharded(bench, state):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=save_rank, args=(r, state, bench.folder)) for r in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    path = bench.folder / "dcp"
    ours = {
        "load_into, DCP": lambda into: ckptfs.load_into(into, path),
        "dcp.load with our Reader": lambda into: dcp.load(
            into, storage_reader=ckptfs.dcp.Reader(path)
        ),
    }
    theirs = {"dcp.load": lambda into: dcp.load(into, checkpoint_id=path)}
    seconds = compare(bench, state, path, theirs | ours)
    for who in ours:
        ratio = seconds["dcp.load"] / seconds[who]
        bench.judge("host", f"{who}, beside dcp.load", ratio, at_least=1)


def from_safetensors(bench, state, what):
    path = bench.folder / "model.safetensors"
    save_file(state, path)

    def copy_mapped(into):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                into[name].copy_(file.get_tensor(name))

    # load_file only maps the file, so its tensors are cloned to own their memory as ours do.
    pairs = {
        "load_into": (copy_mapped, lambda into: ckptfs.load_into(into, path)),
        "load": (
            lambda _: {name: tensor.clone() for name, tensor in load_file(path).items()},
            lambda _: ckptfs.load(path),
        ),
    }
    for call, (theirs, ours) in pairs.items():
        contenders = {f"safetensors as {call}, {what}": theirs, f"{call}, {what}": ours}
        peer, own = compare(bench, state, path, contenders).values()
        bench.judge("host", f"{call}, {what}, beside safetensors", peer / own, at_least=1)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "torch.distributed is")
    with common.benchmark(__doc__) as bench:
        model = make_model(64, 2) if bench.tiny else make_model(2048, 16)
        resharded(bench, model)
        from_safetensors(bench, model, "a model")
        count = 100 if bench.tiny else 100_000
        tiny = {f"t{i}": torch.randn(16) for i in range(count)}
        from_safetensors(bench, tiny, f"{count:,} tensors")
