"""Trains a Hugging Face model for one step under FSDP2 and saves it, with Adam's state, as DCP.

python train.py MODEL DIR [RANKS]
"""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM


def train(rank, ranks, source, folder, meeting):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=ranks)
    model = AutoModelForCausalLM.from_pretrained(source)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (ranks,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    tokens = torch.arange(4)[None] + rank
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments, "step": 1}, checkpoint_id=folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    count = int(sys.argv[3]) if len(sys.argv) > 3 else 4
    with tempfile.TemporaryDirectory() as place:
        torch.multiprocessing.start_processes(
            train, (count, sys.argv[1], sys.argv[2], place), count, start_method="fork"
        )
