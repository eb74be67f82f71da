"""Every run has a process of its own, forked after torch is imported and before CUDA starts."""

import gc
import multiprocessing
import os
import signal
import tempfile
import time
import traceback

import torch
from common import call_timed, size_of

from board import device, loaders, native, savers
from board.models import box, extent

FORK = multiprocessing.get_context("fork")


class RunError(Exception):
    pass


class Child:
    """Runs a generator, which pauses at each yield until resume() is called."""

    def __init__(self, steps, deadline, verbose):
        self.deadline = deadline
        self.log = None if verbose else tempfile.TemporaryFile()  # noqa: SIM115
        self.pipe, theirs = FORK.Pipe()
        self.process = FORK.Process(target=self.serve, args=(steps, theirs), daemon=True)
        gc.freeze()  # or a child's first full collection would copy most of the parent's heap
        self.process.start()
        theirs.close()

    def serve(self, steps, pipe):
        self.pipe.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for fd in (1, 2) if self.log else ():
            os.dup2(self.log.fileno(), fd)
        try:
            for message in steps:
                pipe.send(message)
                pipe.recv()
        except BaseException as error:  # torch's CheckpointException is no Exception
            traceback.print_exc()
            last_line = str(error).strip().rpartition("\n")[2]
            described = RunError(f"{type(error).__name__}: {last_line[:300]}")
            pipe.send(error if isinstance(error, RunError) else described)
        os._exit(0)

    def receive(self):
        if not self.pipe.poll(max(self.deadline - time.monotonic(), 0)):
            raise RunError("timed out")
        try:
            message = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(10)
            said = os.pread(self.log.fileno(), 1 << 20, 0)[-300:] if self.log else b""
            said = " ".join(said.decode(errors="replace").split())
            raise RunError(f"ended with status {self.process.exitcode}: {said}") from None
        if isinstance(message, RunError):
            raise message
        return message

    def resume(self):
        self.pipe.send(None)


def timed(call):
    """Waits for the start, then times a call up to the device's last copy."""
    span = {}

    def whole():
        span["began"] = time.monotonic()
        details = call()
        device.synchronize()
        span["ended"] = time.monotonic()
        return details if isinstance(details, dict) and "way" in details else {}

    device.synchronize()
    yield "ready"
    run = call_timed(whole)
    yield {"peak_bytes": run.peak_bytes, "disk_bytes": run.disk_bytes, **span, **run.output}


def start_daemon_context(path, model):
    """keep_gpu keeps what an earlier load made, so there must have been one: of one element."""
    name, shape = next(iter(model.shapes.items()))
    ones = [1] * len(shape)
    target = device.destinations({name: ones}, "torch")
    native.loader(path, {}, target, {name: box(ones, None, 0, 1)})()


def check(job, case, model):
    for name, whole in model.values(device.name()):
        expected = whole[job.boxes[name]].to(torch.bfloat16)
        if case.format == "sparse":
            expected.zero_()
        if not torch.equal(job.targets[name].view(torch.int16), expected.view(torch.int16)):
            raise RunError(f"wrong bytes in {name}")


def load_steps(case, model, rank, folder, path):
    os.environ.update(case.environment)
    device.warm_up()
    boxes = model.boxes(rank, case.scene.ways)
    shapes = {name: extent(index) for name, index in boxes.items()}
    targets = device.destinations(shapes, case.options.get("alloc", "torch"))
    settings = {} if "mount" in case.options else case.settings
    job = loaders.Job(folder, path, settings, targets, boxes, model, case.scene)
    call = loaders.LOADERS[case.name](job)
    if "keep_gpu" in case.options:
        start_daemon_context(path, model)
    yield from timed(call)
    if case.name != "command":
        check(job, case, model)
    yield {}


def save_steps(case, model, folder, source):
    os.environ.update(case.environment)
    kind = savers.FORMATS[case.format]
    state = dict(model.values(device.name())) if kind.needs_values else {}
    call = kind.prepare(savers.Job(folder / kind.file, model, state, case.settings, source))
    yield from timed(call if case.is_ours else savers.flushed(call, folder))
    yield {"file_bytes": size_of(folder)}


def describe_steps():
    yield device.describe()
