#!/usr/bin/env python3
"""The sizes of deltas between real, consecutive AdamW steps of a BF16 model, beside XOR with zstd.

The F32 master weights start anywhere in their BF16 values' rounding cells, as after a long run.
"""

import argparse
import tempfile
from pathlib import Path

import common
import ckptfs
import numpy as np
import torch
import transformers
import zstandard

TOKENS = 64


def xor_sizes(before, after):
    """The changed elements, and the size of the XOR under zstd: whole, and in planes of bytes."""
    compress, totals = zstandard.ZstdCompressor(level=1).compress, np.zeros(3, int)
    for name, tensor in after.items():
        xor = (tensor.view(torch.int16) ^ before[name].view(torch.int16)).numpy().reshape(-1)
        planes = [np.ascontiguousarray(xor.view("u1")[n::2]) for n in range(2)]
        totals += np.count_nonzero(xor), len(compress(xor)), sum(len(compress(it)) for it in planes)
    return totals


def measure(args, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    weights = dict(model.float().named_parameters())
    for it in weights.values():
        bits = it.data.view(torch.int32)
        bits += torch.randint_like(bits, -32767, 32768) * (bits << 1 != 0)
    text = (common.ROOT / "docs" / "architecture.md").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(args.model)(
        text, return_tensors="pt"
    ).input_ids
    optimizer, before = torch.optim.AdamW(weights.values(), fused=True), {}
    rates = [args.rates[0]] * args.warm_up + args.rates
    for step, rate in enumerate(rates):
        optimizer.param_groups[0]["lr"], batch = rate, ids[:, step * TOKENS :][:, :TOKENS]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 < args.warm_up:
            continue
        after, path = (
            {name: it.detach().bfloat16() for name, it in weights.items()},
            folder / f"{step}",
        )
        ckptfs.save(after, path, compress=True, base=folder / f"{step - 1}" if before else None)
        loaded = ckptfs.load(path)
        assert all(torch.equal(it, loaded[name]) for name, it in after.items())
        if before:
            changed, *others = xor_sizes(before, after)
            sizes = [f"{size / changed:.2f}" for size in (path.stat().st_size, *others)]
            share = changed / sum(it.numel() for it in after.values())
            print(f"{rate:g}", f"{share:.2%}", f"{path.stat().st_size / 1e6:.2f}", *sizes, sep="\t")
        before = after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-6, 3e-6, 1e-5, 3e-5])
    parser.add_argument("--warm-up", type=int, default=5, help="steps before the first delta")
    print("rate\tchanged\tMB\tbytes for each changed element: delta, XOR with zstd, its planes")
    with tempfile.TemporaryDirectory() as name:
        measure(parser.parse_args(), Path(name))
