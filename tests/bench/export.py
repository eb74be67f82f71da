"""Export beside dcp_to_torch_save; and from_pretrained on a mount beside its alternatives.

The model is a Llama with random weights, saved as DCP by four ranks. The source is warm. An export
is synced before it gets its name, so the peer is timed both with and without syncing its output.
"""

import functools
import os
import shutil

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

RANKS = 4


def make_weights(folder, tiny):
    width = 64 if tiny else 2048
    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=2 if tiny else 12,
        vocab_size=16 * width,
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    return {name: torch.randn(t.shape).bfloat16() for name, t in shapes.items()}


def save_rank(rank, weights, folder):
    dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=RANKS)
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    shards = {
        name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)
        for name, tensor in weights.items()
    }
    dcp.save(shards, checkpoint_id=folder)
    dist.destroy_process_group()


def check(found, weights):
    if found.keys() != weights.keys() or not all(torch.equal(found[n], weights[n]) for n in found):
        raise SystemExit("wrong bytes")


def sync(path):
    with path.open("rb") as f:
        os.fsync(f.fileno())


def load(folder):
    """from_pretrained may only map the weights, so this also touches every page of them."""
    state = LlamaForCausalLM.from_pretrained(folder).state_dict()
    for tensor in state.values():
        tensor.view(-1)[::2048].sum()
    return state


def time_export(bench, source, weights):
    out, file = bench.folder / "exported", bench.folder / "converted.pt"
    ours, theirs, synced = [], [], []
    for _ in range(bench.repeat):
        common.make_warm(source)
        ours.append(common.run_timed([common.CKPTFS, "export", source, out]))
        check(load_file(out / "model.safetensors"), weights)
        shutil.rmtree(out)
        theirs.append(common.call_timed(lambda: dcp_to_torch_save(source, file)))
        synced.append(theirs[-1].seconds + common.call_timed(lambda: sync(file)).seconds)
        check(torch.load(file, mmap=True), weights)
        file.unlink()
    seconds = bench.record("export", "ckptfs export, synced", ours)
    peer = bench.record("export", "dcp_to_torch_save", theirs)
    peer_synced = bench.record("export", "dcp_to_torch_save, synced", synced)
    bench.judge("export", "speed beside dcp_to_torch_save", peer / seconds, at_least=2)
    bench.judge("export", "the same, both synced", peer_synced / seconds)
    peak = max(run.peak_bytes for run in ours) / common.MIB
    bench.judge("export", "memory", peak, at_most=512, unit="MiB")


def time_from_pretrained(bench, source, weights):
    point, out = bench.folder / "mount", bench.folder / "converted"

    def convert_and_load():
        out.mkdir()
        shutil.copy(source / "config.json", out)
        dcp_to_torch_save(source, out / "pytorch_model.bin")
        return load(out)

    def checked(function, cached=source):
        # A virtual machine may have given its free pages back, and getting them takes seconds.
        torch.ones(3 * sum(it.nbytes for it in weights.values()), dtype=torch.uint8)
        common.make_warm(cached)
        run = common.call_timed(function)
        check(run.output, weights)
        return run.seconds

    plain = bench.folder / "plain"
    common.run_timed([common.CKPTFS, "export", source, plain])
    mounts = {(): ([], [])}
    if common.CAN_PASS_THROUGH:
        mounts["passthrough=4G",] = [], []
    converting, cached = [], []
    for _ in range(bench.repeat):
        for options, first_and_again in mounts.items():
            with common.mounted(source, point, *options):
                for runs in first_and_again:
                    runs.append(checked(functools.partial(load, point / "safetensors")))
        converting.append(checked(convert_and_load))
        shutil.rmtree(out)
        cached.append(checked(functools.partial(load, plain), plain))
    peer = bench.record("view", "dcp_to_torch_save, then from_pretrained", converting)
    files = bench.record("view", "from_pretrained on cached plain files", cached)
    for options, (first, again) in mounts.items():
        row = "passthrough" if options else "view"
        seconds = bench.record(row, "from_pretrained on safetensors/", first)
        repeated = bench.record(row, "the same again, in the same mount", again)
        bench.judge(row, "speed beside converting first", peer / seconds)
        bench.judge(row, "speed beside cached plain files", files / seconds, at_least=1)
        bench.judge(row, "speed of a repeat beside them", files / repeated)


def main():
    disable_progress_bar()
    with common.benchmark(__doc__) as bench:
        source = bench.folder / "dcp"
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        weights = make_weights(source, bench.tiny)
        torch.multiprocessing.start_processes(
            save_rank, (weights, source), RANKS, start_method="fork"
        )
        torch.set_num_threads(threads)
        time_export(bench, source, weights)
        time_from_pretrained(bench, source, weights)


if __name__ == "__main__":
    main()
