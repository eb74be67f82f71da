"""A whole training job. With release 0.1.0 on the path, running this wrote the fixtures."""

import copy
from pathlib import Path

import ckptfs
import numpy as np
import torch
from torch.optim import lr_scheduler

FIXTURES = Path(__file__).parent.parent / "pack/fixtures"


class Sampler:
    def __init__(self):
        self.state = {"seen": {}, "window": [], "cursor": (0, np.zeros(2))}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def new_job():
    nn = torch.nn
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "eps": 1e-5}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, betas=(0.8, 0.9))
    phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [2, 2, 3])]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [2])
    return {"model": model, "optim": optimizer, "schedule": schedule, "data": Sampler(), "step": 0}


def train(job, steps):
    for _ in range(steps):
        job["optim"].zero_grad()
        job["model"](torch.arange(12.0).reshape(4, 3).sin()).pow(3).sum().backward()
        job["optim"].step()
        job["schedule"].step()
        job["step"] += 1
        data = job["data"].state
        data["seen"][job["step"]] = "shard"
        data["window"].append(torch.tensor([job["step"]]))
        data["cursor"] = job["step"], data["cursor"][1] + 1


def state_of(job):
    state = {k: it.state_dict() if hasattr(it, "state_dict") else it for k, it in job.items()}
    state = copy.deepcopy(state)
    state["data"]["cursor"] = [state["data"]["cursor"][0], *state["data"]["cursor"][1].tolist()]
    return state


if __name__ == "__main__":
    train(job := new_job(), 3)
    ckptfs.save(job, FIXTURES / "job.pack", compress=True)
    torch.save(state_of(job), FIXTURES / "job-expected.pt")
