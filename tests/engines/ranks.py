"""What the engines' jobs share. A job imports its engine once, and forks the ranks of each run."""

import hashlib
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch


def poison(model):
    """So that the bytes that no loader writes are equal too."""
    for parameter in model.parameters():
        if not parameter.is_meta:
            parameter.untyped_storage().fill_(0x3C)


def digests(model):
    """Of every tensor that the model's modules hold, by name."""
    found = {}
    for prefix, module in model.named_modules():
        for name, tensor in (vars(module) | module._buffers | module._parameters).items():
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                data = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
                digest = hashlib.sha256(data.view(-1).view(torch.uint8).numpy()).hexdigest()
                kind = f"{type(tensor).__name__} {tensor.dtype} {list(tensor.shape)}"
                found[f"{prefix}.{name}"] = f"{kind} {digest[:16]}"
    return found


def side_by_side(function, calls):
    """Makes each call in a forked process, all at once, and returns their results."""
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for i, args in enumerate(calls):
            if child := os.fork():
                children.append(child)
                continue
            try:
                Path(folder, str(i)).write_text(json.dumps(function(*args)))
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        for child in children:
            os.waitpid(child, 0)
        return [json.loads(Path(folder, str(i)).read_text()) for i in range(len(calls))]


def main(attempt):
    """JOB PLAN RESULTS. The plan lists [ranks, cases by name]; a case has one result a rank."""

    def run_rank(rank, store, cases):
        results = {}
        for name, case in cases.items():
            try:
                results[name] = attempt(rank, store, **case)
            except Exception:
                results[name] = {"error": traceback.format_exc()}
        return results

    results = {}
    for count, cases in json.loads(Path(sys.argv[1]).read_text()):
        with tempfile.TemporaryDirectory() as folder:
            calls = [(rank, f"file://{folder}/store", cases) for rank in range(count)]
            ranks = side_by_side(run_rank, calls)
        results |= {name: [own[name] for own in ranks] for name in cases}
    Path(sys.argv[2]).write_text(json.dumps(results))
