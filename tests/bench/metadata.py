"""Opening DCP metadata of a million chunks, and planning one rank's load from it.
Also opening a safetensors file of 100,000 tensors. The files are in the page cache."""

import io
import multiprocessing
import os
import pickle

import common
import safetensors.torch
import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

ROWS, COLUMNS = 4, 4096  # of one chunk
RANK = 5


def chunk_bytes(number):
    return bytes([number % 251]) * (ROWS * COLUMNS * 2)


def item(number):
    values = torch.frombuffer(bytearray(chunk_bytes(number)), dtype=torch.bfloat16)
    out = io.BytesIO()
    torch.save(values.reshape(ROWS, COLUMNS), out)
    return out.getvalue()


def box(rank):
    return md.ChunkStorageMetadata(torch.Size([rank * ROWS, 0]), torch.Size([ROWS, COLUMNS]))


def write_dcp(folder, tensors, ranks):
    """Only one rank's data file has content; the others are sparse."""
    names = [f"model.layers.{i // 10}.proj{i % 10}.weight" for i in range(tensors)]
    shape, length, storage = torch.Size([ROWS * ranks, COLUMNS]), len(item(0)), {}
    folder.mkdir()
    for rank in range(ranks):
        file = f"__{rank}_0.distcp"
        (folder / file).write_bytes(b"".join(map(item, range(tensors if rank == RANK else 0))))
        os.truncate(folder / file, tensors * length)
        for i, name in enumerate(names):
            # Each index arrives from another process, so it has its own copy of the name.
            index = md.MetadataIndex(name.encode().decode(), [rank * ROWS, 0], rank)
            storage[index] = _StorageInfo(file, i * length, length)
    state = {
        name: md.TensorStorageMetadata(
            md.TensorProperties(torch.bfloat16), shape, [box(rank) for rank in range(ranks)]
        )
        for name in names
    }
    with (folder / ".metadata").open("wb") as f:
        pickle.dump(md.Metadata(state, storage_data=storage), f)


def open_and_plan_with_torch(folder):
    opening = common.call_timed(FileSystemReader(folder).read_metadata)
    entries, opening.output = opening.output.state_dict_metadata, None
    planning = common.call_timed(
        lambda: [create_read_items_for_chunk_list(*entry, [box(RANK)]) for entry in entries.items()]
    )
    assert all(len(items) == 1 for items in planning.output)
    return opening, planning.seconds


def in_child(function, *args):
    """Keeps gigabytes of freed objects from flattering a later measurement of memory."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, args)


def plan_rank(path, rank, ways, expected):
    """The whole run, and the seconds of opening, planning and loading."""
    out = path.with_name("loaded")
    run = common.run_timed([common.BUILD / "tests/bench/plan_rank", path, rank, ways, out])
    assert out.read_bytes() == expected
    return run, *map(float, run.output.split())


def measure_dcp(bench):
    tensors, ranks = (20, 16) if bench.tiny else (1000, 1024)
    folder, ours, theirs = bench.folder / "dcp", [], []
    in_child(write_dcp, folder, tensors, ranks)
    expected = b"".join(map(chunk_bytes, range(tensors)))
    for _ in range(bench.repeat):
        ours.append(plan_rank(folder, RANK, ranks, expected))
        theirs.append(in_child(open_and_plan_with_torch, folder))
    runs, opening, planning, loading = zip(*ours, strict=True)
    their_opening, their_planning = zip(*theirs, strict=True)

    peak = max(run.peak_bytes for run in runs)
    seconds = bench.record("open", "ckptfs", opening, peak_bytes=peak)
    ratio = bench.record("open", "read_metadata", their_opening) / seconds
    bench.judge("open", "speed beside read_metadata", ratio, at_least=1)
    share = peak / max(their_opening[0].peak_bytes, 1)
    bench.judge("open", "memory beside read_metadata", share, at_most=1)

    seconds = bench.record("plan", "ckptfs", planning)
    ratio = bench.record("plan", "create_read_items_for_chunk_list", their_planning) / seconds
    bench.record("plan", "ckptfs, locating and reading too", loading)
    bench.judge("plan", "speed beside PyTorch's planning", ratio, at_least=1)


def measure_safetensors(bench):
    count, path = 100 if bench.tiny else 100_000, bench.folder / "many.safetensors"
    names = sorted(f"model.layers.{i // 100}.experts.{i % 100}.weight" for i in range(count))
    state = {name: torch.full((2, 4), i % 251, dtype=torch.uint8) for i, name in enumerate(names)}
    safetensors.torch.save_file(state, path)
    expected = b"".join(bytes([i % 251]) * 8 for i in range(count))
    ours, theirs = [], []
    for _ in range(bench.repeat):
        ours.append(plan_rank(path, 0, 1, expected)[1])
        theirs.append(common.call_timed(lambda: safetensors.safe_open(path, "pt")).seconds)
    ratio = bench.record("open", "safe_open", theirs) / bench.record("open", "ckptfs", ours)
    bench.judge("open", f"{count} tensors beside safe_open", ratio, at_least=1)


if __name__ == "__main__":
    with common.benchmark(__doc__) as benchmark:
        measure_dcp(benchmark)
        measure_safetensors(benchmark)
