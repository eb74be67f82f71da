"""A save without collectives leaves each rank values and scalars of its own, under one name."""

import json
import subprocess
import sys

import ckptfs
import pytest
from formats.test_overwrite import save_as_rank
from support import refusal, run

pytestmark = [
    pytest.mark.torch,
    pytest.mark.filterwarnings("ignore:Detected an existing checkpoint"),
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
]
RANKS = range(4)


def state_of(rank):
    import torch

    return {
        "seed": torch.tensor(7 + rank),
        "w": torch.ones(2),
        "scale": torch.tensor(0.5),
        "position": 100 + rank,
        "exhausted": rank == 3,
        "buffer": "x" * 70_000 + str(rank // 2),
        "epoch": 2,
    }


def plain(state):
    return {name: it.tolist() if hasattr(it, "tolist") else it for name, it in state.items()}


def read_as_rank(reader, rank, state):
    """What dcp.load does on one rank."""
    from torch.distributed.checkpoint import DefaultLoadPlanner

    planner, metadata = DefaultLoadPlanner(), reader.read_metadata(rank=rank)
    planner.set_up_planner(state, metadata)
    reader.set_up_storage_reader(metadata, not rank, rank=rank, use_collectives=False)
    reader.read_data(planner.create_local_plan(), planner).wait()
    return state


def pytorch_reads(path, rank):
    from torch.distributed.checkpoint import FileSystemReader

    return plain(read_as_rank(FileSystemReader(path), rank, {"job": state_of(-9)})["job"])


def own_names(path, *options):
    listing = json.loads(run("ls", "--json", path, *options).stdout)
    return {name for name in (*listing["tensors"], *listing["values"]) if "@" in name}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks")
    for rank in RANKS:
        save_as_rank(path, rank, {"job": state_of(rank)})
    return path


@pytest.fixture(params=["folder", "mount", "pack", "mounted pack"])
def source(request, saved, mount, tmp_path):
    if "pack" in request.param:
        run("pack", saved, saved := tmp_path / "job.pack")
    return mount(saved) if "mount" in request.param else saved


def test_each_rank_gets_what_pytorch_gives_it(saved, source):
    from ckptfs.dcp import Reader

    for rank in RANKS:
        want = pytorch_reads(saved, rank)
        assert want["position"] == 100 + rank
        assert plain(read_as_rank(Reader(source), rank, {"job": state_of(-9)})["job"]) == want
        assert plain(read_as_rank(Reader(source, strip="job."), rank, state_of(-9))) == want
        assert plain(read_as_rank(Reader(source, strip="job.", rank=rank), 1, state_of(-9))) == want
        assert plain(ckptfs.load(source, strip="job.", rank=rank)) == want
        state = state_of(-9)
        assert not ckptfs.load_into({"job": state}, source, rank=rank).unexpected_keys
        assert plain(state) == want


def test_only_what_differs_is_listed(source):
    names = {
        f"job.{name}@rank{rank}" for name in ("seed", "position", "buffer") for rank in (1, 2, 3)
    }
    assert own_names(source) == names | {"job.exhausted@rank3"}
    run("verify", source)


def test_a_stream_has_the_ranks_own_scalars(source):
    got = dict(ckptfs.stream(source, strip="job.", rank=2))
    assert plain(got) == {"seed": 9, "w": [1, 1], "scale": 0.5}


def test_globs_take_a_ranks_entry_with_its_name(source):
    got = ckptfs.load(source, select=["job.seed", "*.position"], rank=1)
    assert got == {"job.seed": 8, "job.position": 101}
    assert own_names(source, "--exclude=*[dnr]") == set()
    assert own_names(source, "--select=job.exhausted", "--select=job.w") == {"job.exhausted@rank3"}
    assert own_names(source, "--exclude=*@rank*") == set()
    assert "exclude=*1 matches nothing" in refusal("ls", source, "--exclude=*1")


def test_any_other_rank_gets_the_lowest_ranks(saved):
    for rank in None, 4:
        assert plain(ckptfs.load(saved, strip="job.", rank=rank)) == pytorch_reads(saved, 0)
    with pytest.raises(ValueError, match="rank: '1' is not an int"):
        ckptfs.open(saved, rank="1")


JOB = """
import sys, torch, ckptfs.dcp, torch.distributed as dist, torch.distributed.checkpoint as dcp

folder, rank = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
own, path = {"seed": torch.tensor(rank), "position": 10 + rank}, f"{folder}/save"
dcp.save(own, checkpoint_id=path, use_collectives=False)
dist.barrier()
for load in (
    lambda state: dcp.load(state, checkpoint_id=path),
    lambda state: dcp.load(state, storage_reader=ckptfs.dcp.Reader(path)),
    lambda state: ckptfs.load_into(state, path),
    lambda state: state.update(ckptfs.load(path)),
):
    load(state := {"seed": torch.tensor(-1), "position": -1})
    assert state == own
dist.destroy_process_group()
"""


def test_the_rank_is_that_of_the_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    jobs = [subprocess.Popen([sys.executable, "-c", JOB, tmp_path, rank]) for rank in "01"]
    try:
        assert [job.wait(300) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()


def test_step_counters_that_differ_past_the_first(tmp_path):
    import torch

    for rank in 0, 19, 32:
        state = {f"{i}.step": torch.tensor(19 if (i, rank) == (9, 19) else 5) for i in range(10)}
        save_as_rank(tmp_path, rank, state)
    assert own_names(tmp_path) == {"9.step@rank19"}
    assert ckptfs.load(tmp_path, rank=19)["9.step"] == 19


@pytest.mark.parametrize("kind", ["safetensors", "zstd"])
def test_other_kinds_of_items(tmp_path, kind):
    import torch
    from torch.distributed.checkpoint._extension import ZStandard
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    settings = {"serialization_format": SerializationFormat.SAFETENSORS}
    for rank in range(3):
        state = {"seed": torch.tensor(rank // 2), "position": rank // 2}
        save_as_rank(
            tmp_path,
            rank,
            state,
            **({"_extensions": [ZStandard()]} if kind == "zstd" else settings),
        )
    assert own_names(tmp_path) == {"seed@rank2", "position@rank2"}
    assert ckptfs.load(tmp_path, rank=2) == {"seed": 1, "position": 1}


def test_a_later_ranks_value_that_is_cut_short(tmp_path):
    for rank in range(2):
        save_as_rank(tmp_path, rank, {"position": 1})
    data = tmp_path / "__1_0.distcp"
    data.write_bytes(data.read_bytes()[:-9])
    assert "__1_0.distcp" in refusal("ls", tmp_path)


def test_values_in_a_torch_file_for_each_rank(tmp_path):
    import torch

    folder, files = tmp_path / "actor", []
    folder.mkdir()
    for rank in range(11):
        files.append(folder / f"model_world_size_11_rank_{rank}.pt")
        # JSON shows a tuple as a list, so only the blobs of these differ.
        state = {"position": rank // 10, "ids": (1, 2) if rank == 2 else [1, 2], "same": {3}}
        torch.save(state, files[-1])
    run("pack", folder, tmp_path / "actor.pack")
    for source in folder, tmp_path / "actor.pack":
        assert own_names(source) == {"position@rank10", "ids@rank2"}
        for rank, file in enumerate(files):
            assert ckptfs.load(source, rank=rank) == torch.load(file)
