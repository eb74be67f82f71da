#!/usr/bin/env python3
"""What a save costs a training loop, with ckptfs and with PyTorch's own ways.

It trains a model with Llama-3-8B's shapes in BF16. For each way, it saves the weights and trains on
until the save is durable. It notes how long the call stalled, when the save was durable, and the
time that training lost: by how much the steps until then, and the stall, exceed as many usual ones.
"""

import concurrent.futures
import contextlib
import shutil
import statistics
import time
import warnings

import common
import ckptfs
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAITER = concurrent.futures.ThreadPoolExecutor(1)


class Training:
    def __init__(self, width, layers):
        config = transformers.LlamaConfig(
            hidden_size=width,
            intermediate_size=width * 7 // 2,
            num_hidden_layers=layers,
            num_attention_heads=32,
            num_key_value_heads=8,
            vocab_size=width * 128256 // 4096,
            use_cache=False,
        )
        with torch.device(DEVICE):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self.tokens = torch.randint(config.vocab_size, (2, width // 2))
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
        print(f"{it.staging_bytes / 1e9:.2f} GB of staging")


def overlapped(training, folder):
    yield from saver(training, folder, optimizer=training.optimizer)


def writer(training, folder):
    it = ckptfs.dcp.Writer(folder / "step", compress=True)
    yield lambda state: dcp.async_save(state, storage_writer=it).result
    it.close()


def torch_cached(training, folder):
    cuda = training.tokens.is_cuda  # the cache is pinned memory
    it = dcp.FileSystemWriter(folder / "step", cache_staged_state_dict=cuda, thread_count=4)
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


WAYS = {
    "Saver": saver,
    "Saver with the optimizer": overlapped,
    "async_save with our Writer": writer,
    "async_save, cached staging": torch_cached,
    "async_save, DefaultStager": torch_overlapped,
}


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
    lost = time.perf_counter() - began - steps * usual
    return {"stall": stall, "durable": durable.result() - began, "lost": lost}


def run_way(bench, training, who, usual):
    """The medians, by whether a save is the first and by figure."""
    way, folder, runs = WAYS[who], bench.folder / "run", []
    with contextlib.contextmanager(way)(training, folder) as begin:
        for _ in range(1 if way is torch_overlapped else 1 + bench.repeat):
            shutil.rmtree(folder, ignore_errors=True)
            want = {k: it.clone() for k, it in training.model.state_dict().items()}
            training.tokens.sum().item()  # the device is idle
            runs.append(measure(training, begin, usual))
    if way not in (torch_cached, torch_overlapped):
        got = ckptfs.load(folder / "step", DEVICE)
        assert all(torch.equal(got[k], it) for k, it in want.items()), who
    shutil.rmtree(folder)
    return {
        (when, what): bench.record(f"saving-{what}", f"{who}, {when}", [it[what] for it in some])
        for when, some in (("first", runs[:1]), ("later", runs[1:]))
        for what in runs[0]
        if some
    }


def compare(bench):
    training = Training(128 if bench.tiny else 4096, min(bench.layers, 12))
    usual = statistics.mean([timed(training.step) for _ in range(13)][3:])
    size = sum(it.nbytes for it in training.model.parameters())
    bench.record("saving", "a step without saves", [usual], size_bytes=size)
    got = {way: run_way(bench, training, who, usual) for who, way in WAYS.items()}
    for way, when, what, target in [
        (saver, "first", "stall", 5),
        (saver, "later", "stall", 1.3),
        (overlapped, "later", "stall", 10),
        (saver, "later", "durable", 2),
    ]:
        ratio = got[torch_cached][when, what] / got[way][when, what]
        label = f"{way.__name__}, {when} save, beside async_save"
        bench.judge(f"saving-{what}", label, ratio, at_least=target)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with common.benchmark(__doc__) as given:
        compare(given)
