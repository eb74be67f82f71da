"""What a save costs a training loop, with ckptfs and with PyTorch's own ways.

It trains a model with Llama-3-8B's shapes in BF16. For each way, it saves the weights and trains on
until the save is durable. It prints how long the call stalled, when the save was durable, the
mean time of the steps until then with the stall included, and the time that training lost.
"""

import argparse
import concurrent.futures
import contextlib
import shutil
import statistics
import time
import warnings
from pathlib import Path

import common  # noqa: F401
import ckptfs
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

WAITER = concurrent.futures.ThreadPoolExecutor(1)


class Training:
    def __init__(self, args):
        config = transformers.LlamaConfig(
            hidden_size=args.width,
            intermediate_size=args.width * 7 // 2,
            num_hidden_layers=args.layers,
            num_attention_heads=32,
            num_key_value_heads=8,
            vocab_size=args.width * 128256 // 4096,
            use_cache=False,
        )
        with torch.device(args.device):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.tokens = torch.randint(config.vocab_size, (2, args.width // 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)
        self.before_update = lambda: None

    def step(self):
        loss = self.model(self.tokens, labels=self.tokens).loss
        loss.backward()
        self.before_update()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()


# Each way yields a function that begins a save, and returns one that waits until it is durable.


def saver(training, folder, **options):
    with ckptfs.Saver(folder, **options) as it:
        yield lambda state: it.save(state, "step") or it.wait
        print(f"{'':14}{it.staging_bytes / 1e9:.2f} GB of staging")


def overlapped(training, folder):
    yield from saver(training, folder, optimizer=training.optimizer)


def writer(training, folder):
    it = ckptfs.dcp.Writer(folder / "step", compress=True)
    yield lambda state: dcp.async_save(state, storage_writer=it).result
    it.close()


def torch_cached(training, folder):
    it = dcp.FileSystemWriter(folder / "step", cache_staged_state_dict=True, thread_count=4)
    yield lambda state: dcp.async_save(state, storage_writer=it).result


def torch_overlapped(training, folder):
    """In PyTorch 2.11 this stager fails when it is used again, so give it one run."""
    cuda = training.tokens.is_cuda
    stager = DefaultStager(StagingOptions(cuda, cuda, True, cuda))

    def begin(state):
        it = dcp.FileSystemWriter(folder / "step", thread_count=4)
        response = dcp.async_save(state, storage_writer=it, async_stager=stager)
        training.before_update = response.staging_completion.result
        return response.upload_completion.result

    yield begin
    stager.close()


WAYS = {it.__name__: it for it in (saver, overlapped, writer, torch_cached, torch_overlapped)}


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(training, begin, usual):
    state, steps = training.model.state_dict(), 0
    began = time.perf_counter()
    wait = begin(state)
    stall = time.perf_counter() - began
    durable = WAITER.submit(lambda: (wait(), time.perf_counter())[1])
    while not steps or not durable.done():
        training.step()
        steps += 1
    took = time.perf_counter() - began
    return (
        f"stall {stall:.3f} s, durable {durable.result() - began:.2f} s, {steps} steps of "
        f"{took / steps * 1e3:.1f} ms, lost {took - steps * usual:.3f} s"
    )


def run_way(training, name, runs, folder, usual):
    with contextlib.contextmanager(WAYS[name])(training, folder) as begin:
        for run in range(runs):
            shutil.rmtree(folder, ignore_errors=True)
            want = {k: it.clone() for k, it in training.model.state_dict().items()}
            training.tokens.sum().item()  # the device is idle
            print(f"{name:18}{run}: {measure(training, begin, usual)}", flush=True)
    if not name.startswith("torch"):
        got = ckptfs.load(folder / "step", training.tokens.device)
        assert all(torch.equal(got[k], it) for k, it in want.items()), name
    shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("ways", nargs="*", default=[*WAYS], help="NAME or NAME=RUNS")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    args.folder.mkdir()
    warnings.simplefilter("ignore")
    training = Training(args)
    times = [timed(training.step) for _ in range(13)][3:]
    usual, size = statistics.mean(times), sum(it.nbytes for it in training.model.parameters())
    print(f"{size / 1e9:.2f} GB; without saves, steps of {usual * 1e3:.1f} ms", flush=True)
    for name, _, runs in (it.partition("=") for it in args.ways):
        run_way(training, name, int(runs or 3), args.folder, usual)


if __name__ == "__main__":
    main()
