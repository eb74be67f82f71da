"""`ckptfs stats` and `ckptfs diff`, warm, beside the same jobs in PyTorch.

PyTorch gets every advantage: importing it is off the clock, its files are mapped, it computes in
float32, it works on cache-sized pieces if that is faster, and it skips tensors that are equal.
"""

import json
import math

import common
import torch
from common import CKPTFS, MIB
from safetensors.torch import load_file, save_file

PIECES = {"whole tensors": 1 << 62, "in pieces": 1 << 19}


def make_models(folder, layers, width):
    torch.manual_seed(0)
    shapes = {"attention": (width, width), "mlp": (4 * width, width), "norm": (width,)}
    layer = {name: (torch.randn(shape) * 0.02).bfloat16() for name, shape in shapes.items()}
    model = {f"{i}.{name}": w.roll(i) for i in range(layers) for name, w in layer.items()}
    save_file(model, folder / "a")
    save_file(model, folder / "copy")
    save_file({name: w * 1.01 for name, w in model.items()}, folder / "b")


def torch_stats(path, piece):
    """Looks for NaN and Inf only where the sum shows that there is one."""
    found = {}
    for name, tensor in load_file(path).items():
        low, high, total, squares, zero = math.inf, -math.inf, 0, 0, 0
        for part in tensor.flatten().split(piece):
            x = part.float()
            least, most = torch.aminmax(x)
            low, high = min(low, least.item()), max(high, most.item())
            total += x.sum().item()
            squares += torch.dot(x, x).item()
            zero += x.numel() - torch.count_nonzero(x).item()
        assert math.isfinite(total)
        std = math.sqrt(squares / tensor.numel() - (total / tensor.numel()) ** 2)
        found[name] = {"min": low, "max": high, "zero": zero, "std": std}
    return found


def torch_diff(path_a, path_b, piece):
    found, side_b = {}, load_file(path_b)
    for name, a in load_file(path_a).items():
        b, largest, squares, reference = side_b[name], 0, 0, 0
        if not torch.equal(a.view(torch.int64), b.view(torch.int64)):
            for x, y in zip(a.flatten().split(piece), b.flatten().split(piece), strict=True):
                wide = y.float()
                gap = x.float().sub_(wide).abs_()
                largest = max(largest, gap.max().item())
                squares += torch.dot(gap, gap).item()
                reference += torch.dot(wide, wide).item()
        found[name] = {"max_abs": largest, "relative_l2": math.sqrt(squares / (reference or 1))}
    return found


def check(output, expected):
    found = json.loads(output)
    found = found.get("tensors") or {entry["name"]: entry for entry in found["entries"]}
    assert found.keys() == expected.keys()
    for name, figures in expected.items():
        for key, value in figures.items():
            assert math.isclose(found[name][key], value, rel_tol=1e-2), (name, key)


def compare(bench, job, command, paths, peer, status=0):
    ours, theirs = [], {name: [] for name in PIECES}
    for path in paths:
        common.make_warm(path)
    for _ in range(bench.repeat):
        ours.append(common.run_timed([CKPTFS, command, *paths, "--json"], status=status))
        for name, piece in PIECES.items():
            theirs[name].append(common.call_timed(lambda piece=piece: peer(*paths, piece)))
            check(ours[-1].output, theirs[name][-1].output)
    seconds = bench.record(
        "analyze", f"ckptfs {job}", ours, input_bytes=sum(map(common.size_of, paths))
    )
    best = min(
        bench.record("analyze", f"PyTorch {job}, {name}", runs) for name, runs in theirs.items()
    )
    bench.judge("analyze", f"{job}, speed beside PyTorch", best / seconds, at_least=1)
    peak = max(run.peak_bytes for run in ours) / MIB
    bench.judge("analyze", f"{job}, memory", peak, at_most=512, unit="MiB")


def main():
    with common.benchmark(__doc__) as bench:
        make_models(bench.folder, *((2, 256) if bench.tiny else (24, 2048)))
        a, b, copy = (bench.folder / name for name in ("a", "b", "copy"))
        compare(bench, "stats", "stats", [a], torch_stats)
        compare(bench, "diff", "diff", [a, b], torch_diff, status=1)
        compare(bench, "diff of equals", "diff", [a, copy], torch_diff)


if __name__ == "__main__":
    main()
