"""Train a small FSDP2 model for five steps, and resume it with any number of ranks.

python resume.py run --ranks 4
python resume.py run --ranks 3
"""

import argparse
import tempfile

import ckptfs
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(rank, ranks, folder, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}/store", world_size=ranks, rank=rank)
    say = print if rank == 0 else lambda text: None
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 50), nn.Tanh(), nn.Linear(50, 16))
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    batch = torch.randn(32, 16)

    job = {"model": model, "optim": optimizer, "step": 0}
    with ckptfs.Saver(folder, keep=2, optimizer=optimizer) as saver:
        if latest := saver.latest():
            ckptfs.load_into(job, latest)
            say(f"resumed at step {job['step']}")

        for _ in range(5):
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            job["step"] += 1
            saver.save(job, f"step{job['step']}")
            say(f"step {job['step']} loss {loss.item():.4f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as rendezvous:
        job = (args.ranks, args.folder, rendezvous)
        torch.multiprocessing.start_processes(train, job, args.ranks, start_method="fork")
