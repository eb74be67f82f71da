#!/usr/bin/env python3
"""A bucket with 50 ms to the first byte and 90 MB/s a connection, beside the peers.

Each run is a fresh process, which allocates its destinations before the clock starts and checks
them afterwards. Give --dir a tmpfs, so that no disk is measured.
"""

import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import os
import socket
import subprocess
import urllib.parse
import warnings

import common
import torch
import torch.distributed.checkpoint as dcp
from common import CKPTFS, MIB
from board import models, savers
from board.slow_s3 import DELAY, slow_s3
from safetensors import safe_open
from safetensors.torch import save_file

BUCKET = "s3://bench"
BARE_PART = 16 * MIB
BARE_CONNECTIONS = 64, 128
HAS_GPU = os.path.exists("/dev/nvidiactl")
DEVICE = "cuda" if HAS_GPU else "cpu"


def in_child(function, *args):
    """This process never starts CUDA, so that it can fork."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def write_formats(model, folder):
    state = {name: tensor.cpu() for name, tensor in model.values(DEVICE)}
    split = [f"--split={rule}" for rule in model.split_rules]

    def write(name, saver):
        (folder / name).mkdir()
        saver(savers.Job(folder / name, model, state, {}, None))()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        as_dcp = pool.submit(write, "dcp", savers.as_dcp)
        write("safetensors", savers.as_safetensors)
        write_index(folder / "safetensors")
        for name, flags in ("whole.pack", []), ("tiled.pack", ["--ways=4", *split]):
            command = [CKPTFS, "pack", "--compress", *flags, folder / "safetensors", folder / name]
            subprocess.run(command, check=True, capture_output=True)
        as_dcp.result()
    write_shards(folder / "shards", 100)


def write_index(folder):
    files = {name: it.name for it in folder.iterdir() for name in safe_open(it, "pt").keys()}  # noqa: SIM118
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text("{}")


def write_shards(folder, count):
    folder.mkdir()
    for i in range(count):
        name = f"model-{i + 1:05}-of-{count:05}.safetensors"
        save_file({f"w{i}": torch.empty(50_000)}, folder / name)
    write_index(folder)


def bare(method, folder, connections):
    """One system call for each part of the folder's files, whose bytes go nowhere."""
    server = urllib.parse.urlsplit(os.environ["AWS_ENDPOINT_URL"])
    parts = [
        (file.relative_to(folder.parent.parent), at, min(BARE_PART, file.stat().st_size - at))
        for file in folder.glob("*.safetensors")
        for at in range(0, file.stat().st_size, BARE_PART)
    ]
    room, left = memoryview(bytearray(b"x") * BARE_PART), iter(parts)

    def work(_):
        with socket.create_connection((server.hostname, server.port)) as line:
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for key, at, size in left:
                wanted = f"Range: bytes={at}-{at + size - 1}"
                header = wanted if method == "GET" else f"Content-Length: {size}"
                line.sendall(f"{method} /{key} HTTP/1.1\r\n{header}\r\n\r\n".encode())
                if method == "PUT":
                    line.sendall(room[:size])
                head = line.recv(4096, socket.MSG_PEEK)
                head = line.recv(head.index(b"\r\n\r\n") + 4).split()
                length = int(head[head.index(b"Content-Length:") + 1])
                assert int(head[1]) < 300, head
                assert line.recv_into(room, length, socket.MSG_WAITALL) == length

    with concurrent.futures.ThreadPoolExecutor(connections) as pool:
        return common.call_timed(lambda: len(list(pool.map(work, range(connections)))))


def by_ckptfs(url, targets, boxes, **options):
    import ckptfs

    def run():
        with ckptfs.open(url, **options) as stored:
            ckptfs.fill([(stored[name][boxes[name]], targets[name]) for name in targets])

    return run


def by_runai(url, targets, boxes, concurrency=None):
    if concurrency:
        os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(concurrency)
    from runai_model_streamer import SafetensorsStreamer, list_safetensors

    files = list_safetensors(url)

    def run():
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(files)
            for name, tensor in streamer.get_tensors():
                targets[name].copy_(tensor[boxes[name]])

    return run


class BoxPlanner(dcp.DefaultLoadPlanner):
    """Asks for what a rank's DTensors would, without a process group."""

    def __init__(self, boxes):
        super().__init__()
        self.boxes = boxes

    def create_local_plan(self):
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        items = []
        for name, box in self.boxes.items():
            chunk = dcp.ChunkStorageMetadata(models.corner(box), models.extent(box))
            stored = self.metadata.state_dict_metadata[name]
            items += create_read_items_for_chunk_list(name, stored, [chunk])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index):
        return self.state_dict[index.fqn]


def by_s3torchconnector(url, targets, boxes):
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader

    reader = S3StorageReader("us-east-1", url, S3ClientConfig(force_path_style=True))
    return lambda: dcp.load(targets, storage_reader=reader, planner=BoxPlanner(boxes))


def load(loader, url, model, ways):
    warnings.simplefilter("ignore")
    boxes = model.boxes(ways // 2, ways)
    targets = {
        name: torch.zeros(models.extent(box), dtype=model.stored, device=DEVICE)
        for name, box in boxes.items()
    }
    run, settle = loader(url, targets, boxes), torch.cuda.synchronize if HAS_GPU else bool
    settle()
    timed = common.call_timed(lambda: (run(), settle()))
    for name, tensor in model.values(DEVICE):
        assert torch.equal(targets[name], tensor[boxes[name]]), name
    return dataclasses.replace(timed, output=None)


def save(name, model):
    import ckptfs

    state = dict(model.values(DEVICE))
    return common.call_timed(lambda: ckptfs.save(state, f"{BUCKET}/{name}"))


@dataclasses.dataclass
class Rows:
    bench: common.Bench
    model: models.Model
    counts: list

    def time(self, row, who, function, *args):
        self.counts[:] = 0, 0
        runs = [in_child(function, *args) for _ in range(self.bench.repeat)]
        requests, moved = (count // len(runs) for count in self.counts)
        return self.bench.record(row, who, runs, requests=requests, moved_bytes=moved), runs

    def load(self, row, who, loader, name, ways=1, **changes):
        model = dataclasses.replace(self.model, **changes)
        return self.time(row, who, load, loader, f"{BUCKET}/{name}", model, ways)[0]

    def bare(self, row, method):
        folder = self.bench.folder / "bench/safetensors"
        return min(
            self.time(row, f"bare {method}, {count} connections", bare, method, folder, count)[0]
            for count in BARE_CONNECTIONS
        )

    def llama(self):
        judge, url = self.bench.judge, f"{BUCKET}/safetensors"
        ours, runs = self.time("bucket", "ckptfs", load, by_ckptfs, url, self.model, 1)
        judge(
            "bucket", "memory", max(run.peak_bytes for run in runs) / MIB, at_most=1024, unit="MiB"
        )
        share = 100 * self.bare("bucket", "GET") / ours
        judge("bucket", "speed beside a bare download", share, at_least=90, unit="%")
        usual = self.load("bucket", "Run:ai", by_runai, "safetensors")
        tuned = functools.partial(by_runai, concurrency=32)
        best = min(usual, self.load("bucket", "Run:ai, concurrency 32", tuned, "safetensors"))
        judge("bucket", "speed beside Run:ai's defaults", usual / ours, at_least=2)
        judge("bucket", "speed beside Run:ai's best", best / ours, at_least=1)
        pack = self.load("bucket-pack", "ckptfs, compressed pack", by_ckptfs, "whole.pack")
        judge("bucket-pack", "speed beside Run:ai's best", best / pack, at_least=1.45)
        tiled = self.load("bucket-pack", "ckptfs, TP4 of a tiled pack", by_ckptfs, "tiled.pack", 4)
        judge("bucket-pack", "TP4's speed beside Run:ai's best", best / tiled, at_least=4)

    def dcp(self):
        for row, ways, target in ("bucket-dcp", 1, 2), ("bucket-1of4", 4, 3):
            ours, theirs = (
                self.load(row, f"{who}, DCP, 1 of {ways}", loader, "dcp", ways, loaded_dim=0)
                for who, loader in (
                    ("ckptfs", by_ckptfs),
                    ("s3torchconnector", by_s3torchconnector),
                )
            )
            self.bench.judge(row, "speed beside s3torchconnector", theirs / ours, at_least=target)

    def ls(self):
        command = [CKPTFS, "ls", f"{BUCKET}/shards"]
        seconds, _ = self.time("bucket-ls", "ckptfs ls, 100 shards", common.run_timed, command)
        self.bench.judge("bucket-ls", "time", seconds / DELAY, at_most=6, unit="round trips")

    def saving(self):
        ours, _ = self.time("bucket-save", "ckptfs.save", save, "saved.pack", self.model)
        share = 100 * self.bare("bucket-save", "PUT") / ours
        self.bench.judge("bucket-save", "speed beside a bare upload", share, at_least=90, unit="%")


def compare(rows):
    for measure in rows.ls, rows.llama, rows.saving, rows.dcp:
        measure()


def main(measure=compare):
    with common.benchmark(__doc__) as bench, slow_s3(bench.folder) as counts:
        widths = (4096, 14336, 1024, 32064) if HAS_GPU else (1024, 3584, 256, 32064)
        widths = [width // 16 for width in widths] if bench.tiny else widths
        model = models.Model(models.transformer(widths, 6))
        print(f"{model.nbytes / MIB:.0f} MiB of BF16, to {DEVICE}", flush=True)
        (bench.folder / "bench").mkdir()
        in_child(write_formats, model, bench.folder / "bench")
        measure(Rows(bench, model, counts))


if __name__ == "__main__":
    main()
