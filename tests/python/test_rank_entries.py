"""A save without collectives leaves each rank entries of its own, under one name."""

import json
import subprocess
import sys

import ckptfs
import pytest
from formats.craft import Chunk, contents, dcp, tensor, torch_zip, write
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
        "rng": torch.full((3,), rank // 2, dtype=torch.uint8),
        "env_step": 5 + rank,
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
    names = "seed", "rng", "env_step", "position", "buffer", "exhausted"
    assert own_names(source) == {f"job.{name}@rank{rank}" for name in names for rank in RANKS}
    assert "job.seed" in refusal("cat", source, "job.seed")
    assert run("cat", source, "job.rng@rank2").stdout == b"\1\1\1"
    run("verify", source)


def test_an_export_has_all_but_weights_that_differ(saved, tmp_path):
    import torch

    run("export", saved, tmp_path / "out")
    assert ckptfs.load(tmp_path / "out", rank=2)["job.rng"].tolist() == [1, 1, 1]
    for rank in range(2):
        save_as_rank(tmp_path / "save", rank, {"w": torch.full([2], rank / 2)})
    assert "'w': it differs among the ranks" in refusal("export", tmp_path / "save", tmp_path / "x")


def test_a_stream_has_the_ranks_own_scalars(source):
    got = dict(ckptfs.stream(source, strip="job.", rank=2))
    assert plain(got) == {"seed": 9, "rng": [1, 1, 1], "w": [1, 1], "scale": 0.5}


def test_globs_take_a_ranks_entry_with_its_name(source):
    got = ckptfs.load(source, select=["job.seed", "*.position"], rank=1)
    assert got == {"job.seed": 8, "job.position": 101}
    assert own_names(source, "--exclude=*[dnrgp]") == set()
    assert own_names(source, "--select=job.exhausted", "--select=job.w") == {
        f"job.exhausted@rank{rank}" for rank in RANKS
    }
    assert own_names(source, "--exclude=*@rank*") == set()
    assert "exclude=*1 matches nothing" in refusal("ls", source, "--exclude=*1")


def test_a_new_rank_gets_what_is_shared_and_nothing_else(source):
    from ckptfs.dcp import Reader

    shared = {"w": [1, 1], "scale": 0.5, "epoch": 2}
    got = ckptfs.load(source, strip="job.", rank=4)
    assert plain({name: it for name, it in got.items() if "@" not in name}) == shared
    for name, own in state_of(-9).items():
        if name in shared:
            assert (
                plain(read_as_rank(Reader(source), 4, {"job": {name: own}})["job"])[name]
                == shared[name]
            )
            continue
        with pytest.raises((KeyError, ValueError), match=name):
            ckptfs.load_into({"job": {name: own}}, source, rank=4)
        with pytest.raises(RuntimeError, match=f"Missing key.*{name}"):
            read_as_rank(Reader(source), 4, {"job": {name: own}})


def test_an_older_pack_lists_only_the_ranks_that_differ_from_the_lowest(tmp_path):
    ckptfs.save({"seed": 1, "seed@rank2": 2, "seed@rank3": 3}, path := tmp_path / "old.pack")
    assert [ckptfs.load(path, rank=rank) for rank in RANKS] == [{"seed": n} for n in (1, 1, 2, 3)]


def test_outside_a_job_the_rank_is_0(saved):
    assert plain(ckptfs.load(saved, strip="job.")) == pytorch_reads(saved, 0)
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


@pytest.mark.slow
def test_the_rank_is_that_of_the_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    jobs = [subprocess.Popen([sys.executable, "-c", JOB, tmp_path, rank]) for rank in "01"]
    try:
        assert [job.wait(300) for job in jobs] == [0, 0]
    finally:
        for job in jobs:
            job.kill()


def test_entries_that_differ_in_kind_or_that_some_ranks_lack(tmp_path):
    import torch

    states = [
        {"queue": torch.ones(0), "last": None, "first": torch.ones(1)},
        {"queue": torch.ones(0), "last": torch.tensor(3), "stage": torch.ones(2)},
        {"queue": torch.ones(2), "last": None, "stage": torch.zeros(2)},
    ]
    for rank, state in enumerate(states):
        save_as_rank(tmp_path / "save", rank, state)
    run("pack", tmp_path / "save", tmp_path / "pack")
    for source in tmp_path / "save", tmp_path / "pack":
        for rank, state in enumerate(states):
            got = {n: it for n, it in ckptfs.load(source, rank=rank).items() if "@" not in n}
            assert plain(got) == {"first": [1], **plain(state)}


def test_a_container_gets_no_item_of_another_rank(tmp_path, mount):
    import torch
    from python.zoo import Holder

    queues, seen = ([10, 11, 12], [20, 21], [30], []), ({"a": 1, "z": 1}, {"b": 1, "z": 2}, {}, {})
    states = [
        {"queue": [*map(torch.tensor, queue)], "seen": own | {"all": 0}}
        for queue, own in zip(queues, seen, strict=True)
    ]
    for rank, state in enumerate(states):
        alone = {} if rank else {"log": {"epoch": 3}}
        save_as_rank(tmp_path / "save", rank, {"data": state, **alone})
    run("pack", tmp_path / "save", tmp_path / "pack")
    for source in tmp_path / "save", tmp_path / "pack", mount(tmp_path / "save"):
        for rank, state in enumerate(states):
            got = {"data": Holder({"queue": [torch.tensor(0)] * 3}), "log": Holder({})}
            ckptfs.load_into(got, source, rank=rank)
            assert (got["data"].state, got["log"].state) == (state, {} if rank else {"epoch": 3})
            ckptfs.load_into(got := {"data": {"queue": [], "seen": {}}}, source, rank=rank)
            assert got["data"] == state
        with pytest.raises(KeyError, match=r"'data\.queue\.0' is missing"):
            ckptfs.load_into({"data": Holder({})}, source, rank=4)
        with pytest.raises(KeyError, match=r"'data\.seen\.a' is missing"):
            ckptfs.load_into({"data": Holder({"seen": {"a": 0}})}, source, rank=1)


def save_with(kind, path, rank, state):
    from torch.distributed.checkpoint._extension import ZStandard
    from torch.distributed.checkpoint.filesystem import SerializationFormat
    from torch.utils.serialization import config

    settings = {
        "zstd": {"_extensions": [ZStandard()]},
        "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    }
    with config.patch({"save.compute_crc32": kind != "no crc"}):
        save_as_rank(path, rank, state, **settings.get(kind, {}))


KINDS = "plain", "no crc", "zstd", "safetensors"


@pytest.mark.parametrize("kinds", [*([kind] * 4 for kind in KINDS), KINDS], ids=[*KINDS, "mixed"])
def test_copies_are_compared_whatever_the_writers_settings(tmp_path, kinds):
    import torch

    same = torch.randint(256, (300_000,), dtype=torch.uint8, generator=torch.manual_seed(0))
    for rank, kind in enumerate(kinds):
        own = same.clone()
        own[150_000] = rank // 3
        save_with(kind, tmp_path, rank, {"same": same, "own": own, "seed": torch.tensor(rank // 3)})
    assert own_names(tmp_path) == {f"{name}@rank{n}" for name in ("own", "seed") for n in RANKS}
    for rank in RANKS:
        got = ckptfs.load(tmp_path, rank=rank)
        assert got["own"][150_000] == got["seed"] == rank // 3
    assert torch.equal(ckptfs.load(tmp_path, rank=9)["same"], same)


def test_copies_of_a_shard_must_agree(tmp_path):
    def save(rank, chunk):
        chunk.file = f"__{rank}_0.distcp"
        files = dcp(8, chunk)
        write(tmp_path, {chunk.file: files[chunk.file], f"__{rank}.metadata": files[".metadata"]})

    for rank in RANKS:
        save(rank, Chunk(rank % 2 * 4, 4))
    assert contents(tmp_path) == {"w": bytes(range(8))}
    save(3, Chunk(4, 4, torch_zip(tensor([4]), b"else")))
    assert "tensor 'w': it is sharded, and ranks that should agree" in refusal("ls", tmp_path)


def test_the_newer_of_two_overlapping_saves_survives(tmp_path):
    import torch
    import torch.distributed.checkpoint as torch_dcp
    from ckptfs.dcp import Writer

    class Overtaken(Writer):
        def write_data(self, *args):
            torch_dcp.save({"step": torch.tensor(2)}, storage_writer=Writer(tmp_path))
            return super().write_data(*args)

    with pytest.raises(torch_dcp.CheckpointException, match="began after this one"):
        torch_dcp.save({"step": torch.tensor(1)}, storage_writer=Overtaken(tmp_path))
    assert ckptfs.load(tmp_path) == {"step": 2}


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
        state["rng"] = torch.tensor(rank // 9)
        torch.save(state, files[-1])
    run("pack", folder, tmp_path / "actor.pack")
    for source in folder, tmp_path / "actor.pack":
        assert own_names(source) == {
            f"{name}@rank{n}" for name in ("position", "ids", "rng") for n in range(11)
        }
        for rank, file in enumerate(files):
            assert ckptfs.load(source, rank=rank) == torch.load(file)
