"""A trainer publishes each step as a delta, and a follower with another sharding keeps up with it.

python sync_weights.py train s3://bucket/run --ranks 2 &
python sync_weights.py follow s3://bucket/run --ranks 3
"""

import argparse
import errno
import hashlib
import tempfile
import time

import ckptfs
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

STEPS = 50


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 1000), nn.Tanh(), nn.Linear(1000, 256))


def digest(weights):
    """Only to show that both sides hold the same bits."""
    whole = [it.full_tensor().view(torch.int16).numpy().tobytes() for it in weights.values()]
    return hashlib.sha256(b"".join(whole)).hexdigest()


def train(mesh, run):
    model = fully_shard(new_model(), mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    with ckptfs.Saver(run, delta=True) as saver:
        for step in range(STEPS + 1):
            batch = torch.randn(8, 256)
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            served = {name: it.bfloat16() for name, it in model.state_dict().items()}
            saver.save({"weights": served, "digest": digest(served)}, f"step{step}")


def wait_and_load(state, path, since):
    while True:
        try:
            return ckptfs.load_into(state, path, since=since)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODATA, errno.EINPROGRESS):
                raise
        time.sleep(0.05)


def follow(mesh, run):
    weights = {
        name: distribute_tensor(it.bfloat16().zero_(), mesh, [Shard(it.ndim - 1)])
        for name, it in new_model().state_dict().items()
    }
    state, done = {"weights": weights, "digest": ""}, None
    for step in range(STEPS + 1):
        if step % 10 in (3, 6, 7):  # as if it had been busy
            continue
        done = wait_and_load(state, f"{run}/step{step}", since=done)
        assert digest(weights) == state["digest"]
        if mesh.get_rank() == 0:
            read = done.report.disk_bytes + done.report.page_cache_bytes
            print(f"step {step} is equal: {read} bytes, {done.report.way}")


def main(rank, args, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}/store", world_size=args.ranks, rank=rank)
    (train if args.role == "train" else follow)(init_device_mesh("cpu", (args.ranks,)), args.run)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["train", "follow"])
    parser.add_argument("run", help="a folder, or a URL in a bucket")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as rendezvous:
        job = (args, rendezvous)
        torch.multiprocessing.start_processes(main, job, args.ranks, start_method="fork")
