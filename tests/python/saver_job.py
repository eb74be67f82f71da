"""The Saver on several gloo ranks: saver_job.py SCENARIO FOLDER. Each phase forks new ranks."""

import errno
import itertools
import multiprocessing
import os
import random
import resource
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import ckptfs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed_job import sharded_job, state_of, whole
from helpers import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

FORK, PHASES, STEPS = multiprocessing.get_context("fork"), itertools.count(), 16
folder = Path(sys.argv[2])
durable = FORK.Value("i", 0, lock=False)  # the last step of which a Saver has said so


def run_rank(work, rank, ranks, phase):
    torch.set_num_threads(1)
    store = f"file://{folder}/rendezvous-{phase}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), ranks, rank)
    work(rank)
    if dist.is_initialized():
        dist.barrier()


def start(work, ranks):
    phase = next(PHASES)
    workers = [FORK.Process(target=run_rank, args=(work, r, ranks, phase)) for r in range(ranks)]
    for worker in workers:
        worker.start()
    return workers


def join(workers):
    for worker in workers:
        worker.join()
    return [worker.exitcode for worker in workers]


def run(work, ranks):
    assert join(start(work, ranks)) == [0] * ranks, work.__name__


# ---- Killed and resumed ----


def make_job(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 701), nn.Dropout(), nn.Linear(701, 64))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    torch.manual_seed(100 + seed + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optim": optimizer, "rng": torch.get_rng_state(), "step": 0}


def train(job):
    torch.set_rng_state(job["rng"])
    job["model"](torch.randn(8, 64)).square().mean().backward()
    job["optim"].step()
    job["optim"].zero_grad()
    job["rng"], job["step"] = torch.get_rng_state(), job["step"] + 1


def gathered(job):
    return whole(job | {name: job[name].state_dict() for name in ("model", "optim")})


def assert_is_as_without_saves(job, rank):
    assert_same(gathered(job), torch.load(folder / f"want-{job['step']}-{rank}.pt"))


def train_without_saves(rank):
    job = make_job(0)
    for _ in range(STEPS):
        train(job)
        torch.save(gathered(job), folder / f"want-{job['step']}-{rank}.pt")


def train_on(rank):
    job = make_job(0)
    with ckptfs.Saver(folder / "run", keep=2, optimizer=job["optim"]) as saver:
        if latest := saver.latest():
            ckptfs.load_into(job, latest)
        first = job["step"]
        while job["step"] < STEPS:
            train(job)
            saver.save(job, f"step{job['step']}")
            if job["step"] > first + 1 and not rank:
                durable.value = job["step"] - 1
    assert_is_as_without_saves(job, rank)


def check_latest(rank):
    job = make_job(1)
    ckptfs.load_into(job, ckptfs.Saver(folder / "run").latest(), rank=rank % 2)
    assert job["step"] >= durable.value
    assert_is_as_without_saves(job, rank % 2)


def killed():
    dice = random.Random(0)
    run(train_without_saves, 2)
    for _ in range(4):
        before, workers = durable.value, start(train_on, 2)
        while durable.value == before and workers[0].is_alive():
            time.sleep(0.001)
        time.sleep(dice.uniform(0, 0.02))
        for worker in dice.sample(workers, 2):
            worker.kill()
            time.sleep(dice.uniform(0, 0.01))
        join(workers)
        run(check_latest, 3)
    run(train_on, 2)
    assert {"step15", "step16"} <= {*os.listdir(folder / "run")}
    with ckptfs.Saver(folder / "run", keep=1) as saver:
        saver.save({}, "last")
    assert [it for it in (folder / "run").iterdir() if any(it.iterdir())] == [folder / "run/last"]


# ---- Who writes what ----


def part_sizes(step):
    return [it.stat().st_size for it in sorted(Path(step).glob("part-*"))]


def share(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with ckptfs.Saver(folder / "run", compress=False) as saver:
        state = state_of(sharded_job(mesh, seed=1, steps=2), step=2)
        for name, ones in ("scalar", torch.tensor(3.0)), ("empty", torch.ones(0, 2)):
            state[name] = distribute_tensor(ones, mesh, [Replicate(), Replicate()])
        saver.save(state, "2d")
        saver.wait()
        got, want = {name: {} for name in ("model", "optim")}, whole(state)
        ckptfs.load_into(got, saver.latest())
        assert_same(got, {name: want[name] for name in got})
        assert [*got["model"]] == [*want["model"]]
        got = ckptfs.load(saver.latest(), select=["scalar", "empty"])
        assert_same(got, {name: want[name] for name in ("scalar", "empty")})

        tensors = [torch.full([1 << 16], float(i)) for i in range(12)]
        state = {f"plain{i}": it for i, it in enumerate(tensors[:4])} | {"tied": tensors[3]}
        for i, it in enumerate(tensors[4:8]):
            state[f"hybrid{i}"] = distribute_tensor(it, mesh, [Replicate(), Shard(0)])
        for i, it in enumerate(tensors[8:]):
            state[f"on one axis{i}"] = distribute_tensor(it, mesh["tp"], [Shard(0)])
        for name in "shared", "shared again":
            saver.save(state, name)
        saver.wait()
        got = ckptfs.load(saver.latest())
        assert_same(got, whole(state))
        assert got["tied"].data_ptr() == got["plain3"].data_ptr()
        assert all(3 << 18 < it < 4 << 18 for it in part_sizes(saver.latest()))

        def own(rank):
            state = {f"w{i}": torch.full([99_999], float(rank == i)) for i in range(4)}
            queue = [torch.ones(2)] * (1 + rank)
            return state | {"seen": [rank // 2], "same": 1, "queue": queue}

        saver.save(own(rank), "own")
        saver.wait()
        got = dict.fromkeys(own(rank)) | {"queue": []}
        ckptfs.load_into(got, saver.latest())
        assert_same(got, own(rank))
        with pytest.raises(KeyError, match="seen"):
            ckptfs.load_into({"same": 0, "seen": None}, saver.latest(), rank=4)

        norm = nn.BatchNorm1d(3)
        norm.running_mean += rank % 2
        saver.save(norm, "buffers")
        saver.wait()
        for loader, want in (rank, rank % 2), (4, 0):
            ckptfs.load_into(norm := nn.BatchNorm1d(3), saver.latest(), rank=loader)
            assert_same(norm.running_mean, torch.zeros(3) + want)

        stage = distribute_tensor(torch.ones(4) * (rank // 2), mesh["tp"], [Shard(0)])
        with pytest.raises(ValueError, match=r"'w@rank[23]': another rank holds other values"):
            saver.save({"w": stage}, "pipeline")
        with pytest.raises(ValueError, match="pending reduction"):
            saver.save({"w": distribute_tensor(tensors[1], mesh["tp"], [Partial()])}, "partial")

    with ckptfs.Saver(folder / f"pair{rank // 2}", group=mesh.get_group("tp")) as saver:
        saver.save({"w": stage, "rank": rank}, "a")
    assert_same(ckptfs.load(saver.latest()), {"w": torch.ones(4) * (rank // 2), "rank": rank})
    if rank == 3:
        with ckptfs.Saver(folder / "alone", group=False) as saver:
            saver.save({"w": tensors[1]}, "a")
        assert len(part_sizes(saver.latest())) == 1


def shared():
    run(share, 4)
    assert sorted(os.listdir(folder / "run")) == ["2d", "buffers", "own", "shared", "shared again"]


# ---- Failures ----


def noise(step):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return {"w": distribute_tensor(torch.randn(1 << 20), mesh, [Shard(0)]), "step": step}


def fail_on_one_rank(rank):
    saver = ckptfs.Saver(folder / "run", keep=1)
    saver.save(noise(1), "1")
    with pytest.raises(TypeError, match="cannot be pickled"):
        saver.save({"f": (lambda: 0) if rank else 0}, "2")
    with pytest.raises(ValueError, match="different steps"):
        saver.save({}, str(rank))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for name in "21":
        if rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        saver.save(noise(2), name)
        dist.all_reduce(torch.ones(1))
        with pytest.raises(OSError) as caught:
            saver.save({}, "never")
        assert caught.value.errno == errno.EFBIG
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert ckptfs.load(saver.latest())["step"] == 1
    if rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    saver.save(noise(2), "2")
    if not rank:  # the ranks stay in step though only one has waited
        with pytest.raises(OSError):
            saver.wait()
    with pytest.raises(OSError):
        saver.save({}, "never")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    saver.save(noise(3), "3")
    dist.destroy_process_group()


def die_before_the_commit(rank):
    if rank:
        ckptfs._writing.Writing.finish = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    saver = ckptfs.Saver(folder / "run", keep=1)
    with pytest.raises(OSError, match="a rank has died"):
        saver.save(noise(4), "4")
        saver.wait()
    os._exit(3)


class FailingPlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        assert not dist.get_rank()
        return super().create_local_plan()


def save_through_dcp(rank):
    writer = ckptfs.dcp.Writer(folder / "dcp", staging="6M")
    state = noise([1]) | {"replica": torch.ones(3 << 20)}
    want = whole(state) | {"step": [1], "replica": torch.ones(3 << 20)}
    with pytest.raises(dcp.CheckpointException):
        dcp.async_save(state, storage_writer=writer, planner=FailingPlanner()).result()
    dcp.save(state, storage_writer=writer)
    future = dcp.async_save(state, storage_writer=writer)
    state["w"].zero_(), state["replica"].zero_(), state["step"].clear()
    future.result()
    assert_same(ckptfs.load(folder / "dcp"), want)
    assert len(ckptfs._stager._stagings) == 1
    writer.close()


def failing():
    run(fail_on_one_rank, 2)
    assert join(start(die_before_the_commit, 2)) == [3, -9]
    assert os.listdir(folder / "run") == ["3"] and ckptfs.load(folder / "run/3")["step"] == 3
    run(save_through_dcp, 2)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    globals()[sys.argv[1]]()
