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


def run_rank(rank, store, cases, attempt):
    results = {}
    for name, case in cases.items():
        try:
            results[name] = attempt(rank, f"file://{store}", **case)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    return results


def main(attempt):
    """JOB PLAN RESULTS. The plan is a list of [ranks, cases by name]; a case has a result a rank."""
    results = {}
    for count, cases in json.loads(Path(sys.argv[1]).read_text()):
        with tempfile.TemporaryDirectory() as folder:
            children = []
            for rank in range(count):
                if child := os.fork():
                    children.append(child)
                    continue
                own = run_rank(rank, f"{folder}/store", cases, attempt)
                Path(folder, str(rank)).write_text(json.dumps(own))
                os._exit(0)
            assert not any(os.waitpid(child, 0)[1] for child in children)
            ranks = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]
        results |= {name: [own[name] for own in ranks] for name in cases}
    Path(sys.argv[2]).write_text(json.dumps(results))
