"""One job of several gloo ranks: distributed_job.py JOB RANKS FOLDER."""

import multiprocessing
import os
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path

import ckptfs
import torch
import torch._dynamo  # optimizers import it late, which each rank would repeat
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard


def sharded_job(mesh, seed, steps):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 20), nn.ReLU(), nn.Linear(20, 10), nn.Linear(10, 2))
    if mesh.ndim == 2:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.Adam(model.parameters(), 0.01 * seed, (0.5 + seed / 10, 0.99))
    for _ in range(steps):
        model(torch.randn(4, 7)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def state_of(job, step=0):
    return dict(zip(("model", "optim"), get_state_dict(*job), strict=True)) | {"step": step}


def whole(state):
    return torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, state)


def save(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    state = state_of(sharded_job(mesh, seed=1, steps=3), step=3)
    dcp.save(state, checkpoint_id=folder / "dcp")
    dcp.save(state, storage_writer=ckptfs.dcp.Writer(folder / "packs"))
    dcp.async_save(
        state, storage_writer=ckptfs.dcp.Writer(folder / "async", compress=True)
    ).result()
    replica = {"w": torch.ones(1 << 18)}
    dcp.save(replica, storage_writer=ckptfs.dcp.Writer(folder / "replica"))
    gathered = whole(state)
    if dist.get_rank() == 0:
        torch.save(gathered, folder / "whole.pt")


def save_in_processes(folder):
    # Left to itself, PyTorch would have these processes meet on every address of the machine.
    listener = socket.create_server(("127.0.0.1", 0))
    ports = [listener.getsockname()[1]]
    store = dist.TCPStore("127.0.0.1", ports[0], is_master=True, master_listen_fd=listener.detach())
    dist.broadcast_object_list(ports)
    os.environ.update(DCP_USE_PREFIX_STORE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[0]))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for step in 1, 2:
        want = {"w": torch.arange(10.0) * step, "step": step}
        dcp.async_save(
            want | {"w": distribute_tensor(want["w"], mesh, [Shard(0)])},
            storage_writer=ckptfs.dcp.Writer(folder / "packs", assets=folder / "assets"),
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        ).result()
        assert_same(ckptfs.load(folder / "packs"), want)
    dist.barrier()
    for child in multiprocessing.active_children():
        child.kill()
    del store


def resume(folder):
    if dist.get_world_size() == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        placements(folder, mesh)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    want = state_of(sharded_job(mesh, seed=2, steps=0))
    dcp.load(want, checkpoint_id=folder / "dcp")
    assert_same(whole(want), torch.load(folder / "whole.pt"))
    for name in "dcp", "packs", "async", "whole.pt":
        state = state_of(sharded_job(mesh, seed=3, steps=0))
        dcp.load(state, storage_reader=ckptfs.dcp.Reader(folder / name))
        assert_same(state, want)

        state = state_of(sharded_job(mesh, seed=3, steps=0))
        ckptfs.load_into(state, folder / name)
        assert_same(state, want)

        model, optimizer = job = sharded_job(mesh, seed=3, steps=0)
        ckptfs.load_into({"model": model, "optim": optimizer}, folder / name)
        assert_same(state_of(job, step=3), want)


def placements(folder, mesh):
    checkpoint = ckptfs.open(folder / "dcp")
    want = torch.load(folder / "whole.pt")["model"]
    for name, *layout in [
        ("0.weight", Shard(1), Shard(1)),
        ("0.weight", Shard(1), Shard(0)),
        ("0.weight", Replicate(), Shard(1)),
        ("0.weight", _StridedShard(0, split_factor=2), Shard(0)),
        ("0.weight", _StridedShard(0, split_factor=5), Shard(1)),
        ("0.weight", Partial(), Shard(0)),
        ("0.weight", Partial("max"), Partial("max")),
        ("3.weight", Shard(0), Shard(0)),
    ]:
        target = distribute_tensor(torch.ones_like(want[name]), mesh, layout, src_data_rank=None)
        ckptfs.load_into({"model": {name: target}}, checkpoint)
        assert_same(target.full_tensor(), want[name], layout)


def die_while_saving(folder):
    class Dying(ckptfs.dcp.Writer):
        def write_data(self, plan, planner):
            written = super().write_data(plan, planner)
            dist.barrier()
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return written

    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    try:
        dcp.save(state_of(sharded_job(mesh, 4, 1)), storage_writer=Dying(folder / "packs"))
    except RuntimeError:
        os._exit(3)


def run_rank(job, rank, ranks, folder):
    torch.set_num_threads(1)
    store = f"file://{folder}/rendezvous-{os.getppid()}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), ranks, rank)
    globals()[job](folder)
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    job, ranks, folder = sys.argv[1], int(sys.argv[2]), Path(sys.argv[3])
    # Forking spares each rank the import of PyTorch.
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=run_rank, args=(job, r, ranks, folder)) for r in range(ranks)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    print(*(worker.exitcode for worker in workers))
