#!/usr/bin/env python3
"""A Llama of which each step changes 2% of the elements, nine in ten by one unit.

One process holds the trainer's weights and a follower's, as a serving process would hold its own
between reloads. After each load the two are compared. The peers that are installed take part.
"""

import functools
import importlib.util
import os
import statistics
import time
import types

import common
import ckptfs
import torch
from board import device, loaders
from board.models import all_models
from board.slow_s3 import slow_s3

SHARE, STEPS = 0.02, 16
# Where each step's delta lies when the follower takes it. The first also sets its memory up.
PLACES = ["first", *["warm"] * 7, *["cold"] * 4, *["bucket"] * 4]
PEERS = {
    "warm": [
        ("safetensors", {}, {}),
        ("instanttensor", {}, {"INSTANTTENSOR_BACKEND": "MMAP"}),
        ("instanttensor", {}, {"INSTANTTENSOR_BACKEND": "BUFFERED"}),
    ],
    "cold": [("instanttensor", {"io_depth": "32"}, {})],
}


def train(weights):
    """The larger changes are of 2 to 255 units, evenly on a log scale. Returns how many change."""
    changed = 0
    for bits in (it.view(torch.int16).view(-1) for it in weights.values()):
        count, where = int(SHARE * len(bits)), {"device": bits.device}
        at = torch.randint(len(bits), [count], **where).unique()
        size, kind, sign = torch.rand(3, len(at), **where)
        steps = torch.where(kind < 0.9, 1, 2 ** (1 + 7 * size)) * torch.where(sign < 0.5, -1, 1)
        bits[at] += steps.to(torch.int16)
        changed += len(at)
    return changed


class Run:
    def __init__(self, bench):
        self.bench, self.folder = bench, bench.folder / "run"
        self.model = all_models(bench.layers, bench.tiny)["llama"]
        self.trainer = {name: it.mul_(0.02) for name, it in self.model.values(device.name())}
        self.follower = {name: torch.empty_like(it) for name, it in self.trainer.items()}
        self.times = {}

    def timed(self, what, function):
        device.synchronize()
        start = time.perf_counter()
        result = function()
        device.synchronize()
        self.times.setdefault(what, []).append(time.perf_counter() - start)
        return result

    def load(self, what, function, afresh=False):
        for it in self.follower.values() if afresh else ():
            it.zero_()
        result = self.timed(what, function)
        for name, it in self.trainer.items():
            assert torch.equal(it.view(torch.int16), self.follower[name].view(torch.int16)), name
        return result

    def median(self, row, what):
        return self.bench.record(row, what, self.times[what])

    def path(self, step):
        return self.folder / f"{step}.pack"

    def follow(self):
        self.timed("a full pack", lambda: ckptfs.save(self.trainer, self.path(0), compress=True))
        common.make_warm(self.path(0))
        for _ in range(self.bench.repeat):
            done = self.load("its full pack", lambda: ckptfs.load_into(self.follower, self.path(0)))
        self.median("delta-chain", "its full pack")
        sizes = []
        for step, place in enumerate(PLACES, 1):
            changed, path, base = train(self.trainer), self.path(step), self.path(step - 1)
            self.timed("a delta", lambda: ckptfs.save(self.trainer, path, base=base))  # noqa: B023
            sizes.append(path.stat().st_size / changed)
            (common.make_cold if place == "cold" else common.make_warm)(path)
            source = f"s3://run/{path.name}" if place == "bucket" else path
            update = lambda: ckptfs.load_into(self.follower, source, since=done)  # noqa: B023, E731
            done = self.load(f"update, {place}", update)
            assert done.report.way == "updated in place"
            self.times.setdefault(f"of that in C, {place}", []).append(done.report.seconds)
        self.median("delta-update", "of that in C, warm")
        size = statistics.median(sizes)
        self.bench.judge("delta-size", "for each changed element", size, at_most=2, unit="bytes")
        full, delta = (
            self.median("delta-write", "a full pack"),
            self.median("delta-write", "a delta"),
        )
        self.bench.judge(
            "delta-write", "speed of writing a delta beside a full pack", full / delta, at_least=1
        )
        return {
            place: self.median("delta-update", f"update, {place}")
            for place in dict.fromkeys(PLACES)
        }

    def afresh(self):
        common.make_warm(self.folder)
        warm = f"afresh through {STEPS} deltas"
        sources = {f"{warm}, bucket": f"s3://run/{STEPS}.pack", warm: self.path(STEPS)}
        for what, source in sources.items():
            load = functools.partial(ckptfs.load_into, self.follower, source)
            for _ in range(self.bench.repeat):
                self.load(what, load, afresh=True)
            seconds = self.median("delta-chain", what)
        return seconds

    def best_peer(self, place):
        folder, seconds = self.bench.folder / "model", []
        for name, settings, variables in PEERS[place] if device.is_gpu() else PEERS["warm"][:1]:
            if not importlib.util.find_spec(name):
                continue
            boxes, what = (
                self.model.boxes(0, 1),
                " ".join([name, *variables.values()]) + f", {place}",
            )
            job = loaders.Job(folder, folder, settings, self.follower, boxes, self.model, None)
            os.environ.update(variables)
            for _ in range(self.bench.repeat if place == "warm" else 1):
                (common.make_warm if place == "warm" else common.make_cold)(folder)
                self.load(what, loaders.LOADERS[name](job), afresh=True)
            for variable in variables:
                del os.environ[variable]
            seconds.append(self.median("delta-update", what))
        return min(seconds)

    def from_bucket(self):
        """Whichever is faster of Run:ai and our own full load."""
        loads = {"ckptfs in full, bucket": lambda: ckptfs.load_into(self.follower, "s3://model")}
        if importlib.util.find_spec("runai_model_streamer_s3"):
            files = ["s3://model/model.safetensors"]
            job = types.SimpleNamespace(files=files, fill=self.fill)
            loads["Run:ai, bucket"] = loaders.by_runai(job)
        for what, load in loads.items():
            self.load(what, load, afresh=True)
            yield what, self.median("delta-update", what)

    def fill(self, pairs):
        for name, tensor in pairs:
            self.follower[name].copy_(tensor)


def measure(bench):
    run = Run(bench)
    device.warm_up()
    print(f"{run.model.nbytes / 1e9:.2f} GB on {device.name()}", flush=True)
    updates, afresh = run.follow(), run.afresh()
    ckptfs.save(run.trainer, bench.folder / "model" / "model.safetensors")
    cold, warm = run.best_peer("cold"), run.best_peer("warm")
    bench.judge(
        "delta-update", "an update beside the best peer, warm", warm / updates["warm"], at_least=8
    )
    bench.judge(
        "delta-update", "an update beside the best peer, cold", cold / updates["cold"], at_least=25
    )
    bench.judge("delta-chain", "a chain beside the best peer, warm", warm / afresh, at_least=1)
    for what, seconds in run.from_bucket():
        bench.judge("delta-update", f"an update beside {what}", seconds / updates["bucket"])


if __name__ == "__main__":
    with common.benchmark(__doc__) as given, slow_s3(given.folder):
        measure(given)
