"""ckptfs.from_pretrained beside transformers' own, onto a GPU if there is one.

A first load of each kind measures peak memory, and the median of the next ones is the warm time.
Every parameter of every load is compared with the model that was saved.
"""

import contextlib
import functools
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import common
import torch
import transformers
from transformers import AutoModelForCausalLM

import ckptfs  # isort: skip (common finds the build)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TARGETS = {"llama": 6, "moe": 4}


def configs(tiny):
    """Llama-3-8B, and eight layers of Qwen3-30B-A3B."""

    def widths(**sizes):
        return {name: size // 64 if tiny else size for name, size in sizes.items()}

    llama = widths(hidden_size=4096, intermediate_size=14336, vocab_size=128256)
    moe = widths(hidden_size=2048, moe_intermediate_size=768, head_dim=128, vocab_size=151936)
    return {
        "llama": transformers.LlamaConfig(**llama, num_key_value_heads=8),
        "moe": transformers.Qwen3MoeConfig(**moe, num_hidden_layers=8, num_experts=128),
    }


def write(model, folder):
    model.save_pretrained(folder, max_shard_size="5GB")
    if folder.name == "llama":
        common.run_timed([common.CKPTFS, "pack", "--compress", folder, folder.with_suffix(".pack")])


@contextlib.contextmanager
def gpu_peak(figures):
    """Of the whole device, since ckptfs's own buffers are not PyTorch's."""
    if DEVICE != "cuda":
        yield
        return
    free, done = [torch.cuda.mem_get_info()[0]], threading.Event()

    def watch():
        while not done.wait(0.01):
            free.append(torch.cuda.mem_get_info()[0])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    figures["gpu_bytes"] = free[0] - min(free)


def timed(load, saved):
    def complete():
        model = load(device_map=DEVICE)
        getattr(torch, DEVICE).synchronize()
        return model

    run = common.call_timed(complete)
    got, want = run.output.state_dict(), saved.state_dict()
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert torch.equal(got[name].view(torch.int16), tensor.view(torch.int16)), name
        got[name].zero_()  # the next load may be given this memory
    run.output = None
    del got
    gc.collect()
    torch.cuda.empty_cache()
    return run


def contenders(folder):
    pack = folder.with_suffix(".pack")
    ours = functools.partial(ckptfs.from_pretrained, AutoModelForCausalLM)
    listed = [
        ("transformers", folder, functools.partial(AutoModelForCausalLM.from_pretrained, folder)),
        ("ckptfs", folder, functools.partial(ours, folder)),
        ("ckptfs, compressed pack", pack, functools.partial(ours, pack)),
    ]
    return [it for it in listed if it[1].exists()]


def judge(bench, row, seconds, target=None):
    theirs, *others = seconds
    for who in others:
        ratio = seconds[theirs] / seconds[who]
        bench.judge(row, f"{who}: beside transformers", ratio, at_least=target)


def warm(bench, row, saved):
    seconds = {}
    for who, path, load in contenders(bench.folder / row):
        common.make_warm(path)
        figures = {}
        with gpu_peak(figures):
            first = timed(load, saved)
        runs = [timed(load, saved) for _ in range(bench.repeat)]
        figures |= {"peak_bytes": first.peak_bytes, "first_seconds": first.seconds}
        seconds[f"warm, {who}"] = bench.record(row, f"warm, {who}", runs, **figures)
    judge(bench, row, seconds, TARGETS[row])
    tensors_only = functools.partial(ckptfs.load, bench.folder / row, DEVICE)
    runs = []
    for _ in range(bench.repeat):
        runs.append(common.call_timed(lambda: len(tensors_only())))
        torch.cuda.empty_cache()
    bench.record(row, "warm, ckptfs.load without a model", runs)


def cold(bench, row, saved):
    seconds = {}
    for who, path, load in contenders(bench.folder / row):
        common.make_cold(path)
        seconds[f"cold, {who}"] = bench.record(row, f"cold, {who}", [timed(load, saved)])
    judge(bench, row, seconds)


def main():
    transformers.logging.disable_progress_bar()
    with common.benchmark(__doc__) as bench:
        os.environ["XDG_CACHE_HOME"] = str(bench.folder)
        torch.manual_seed(0)
        with torch.device(DEVICE):
            models = {
                row: AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
                for row, config in configs(bench.tiny).items()
            }
        with ThreadPoolExecutor() as pool:
            list(pool.map(write, models.values(), [bench.folder / row for row in models]))
        for file in common.files_under(bench.folder):
            with file.open("rb") as written:
                os.fdatasync(written.fileno())
        torch.cuda.empty_cache()
        for measure in warm, cold:
            for row, model in models.items():
                measure(bench, row, model)


if __name__ == "__main__":
    main()
