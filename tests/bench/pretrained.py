#!/usr/bin/env python3
"""ckptfs.from_pretrained beside transformers' own, onto a GPU if there is one.

A first load of each kind measures peak memory, and the median of the next ones is the warm time.
Every parameter of every load is compared with that of transformers' first load.
On a CPU, transformers only maps the files, so it has no cold load there.
"""

import contextlib
import functools
import gc
import importlib

import common
import llms
import torch
import transformers
from llms import DEVICE
from transformers import AutoModelForCausalLM

import ckptfs  # isort: skip (common finds the build)

TARGETS = {"llama-warm": 6, "moe-warm": 4}


def timed(load, expected, figures=None):
    """The first load of all fills `expected`. With `figures`, it notes the GPU's peak there."""

    def complete():
        model = load(device_map=DEVICE)
        llms.synchronize()
        return model

    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.nullcontext() if figures is None else llms.gpu_peak(figures):
        run = common.call_timed(complete)
    got = {name: it.view(torch.int16) for name, it in run.output.state_dict().items()}
    run.output = None
    if not expected:
        expected.update({name: it if it.is_cuda else it.clone() for name, it in got.items()})
        return run
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(got[name], tensor), name
        got[name].zero_()  # the next load may be given this memory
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


def measure(bench, row):
    (name, cache), shown = row.split("-"), f"pretrained-{row}"
    seconds, expected = {}, {}
    for who, path, load in contenders(bench.folder / name):
        figures = {}
        (common.make_warm if cache == "warm" else common.make_cold)(path)
        runs = [first := timed(load, expected, figures)]
        if cache == "warm":
            runs = [timed(load, expected) for _ in range(bench.repeat)]
        else:
            llms.require_cold(first, path)
        figures |= {"peak_bytes": first.peak_bytes, "first": first.seconds}
        seconds[who] = bench.record(shown, who, runs, **figures)
    theirs = seconds.pop("transformers")
    for who, ours in seconds.items():
        bench.judge(shown, f"{who}: beside transformers", theirs / ours, at_least=TARGETS.get(row))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for module in "transformers.models.llama.modeling_llama", "ckptfs._transformers":
        importlib.import_module(module)  # so that no cold load pays for it
    args = llms.options(__doc__, ["llama", "moe"])
    with llms.benchmark(args) as results:
        for given in args.rows:
            measure(results, given)
