"""Loading a whole checkpoint into new arrays, and any slices into given ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, Literal, Self, TypeAlias, Unpack, overload

from . import _core
from ._arguments import Callback, Options, Path, Progress, as_callback
from ._arrays import Allocator, Framework
from ._batch import Batch
from ._checkpoint import Checkpoint, LazyTensor, opened
from ._report import Report, Tally

# Device memory is slow to allocate, so each batch loads while the next, larger one is allocated.
FIRST_BATCH = 256 << 20
BATCH_GROWTH = 4

PAGE = 4096  # mapping less saves no memory, and a process may have only so many mappings


def run_all(batches: list[tuple[Batch, int]], progress: Progress) -> Report:
    """Runs batches, given with their sizes, and reports them as one."""
    report, total, before = as_callback(progress), sum(size for _, size in batches), 0

    def part_of(before: int, size: int) -> Callback | None:
        return report and (lambda done, _: report(before + min(done, size), total))

    tally = Tally(None)
    for batch, size in batches:
        tally.add(batch.run(part_of(before, size)))
        before += size
    if report:
        report(total, total)
    return tally.report


def read_tensors(
    checkpoint: Checkpoint, allocator: Allocator, mmap: bool, progress: Progress
) -> dict[str, Any]:
    handle = checkpoint._handle
    arrays: dict[str, Any] = {}
    first_names: dict[int, str] = {}  # of each set of tied tensors
    started: list[tuple[Batch, int]] = []
    with contextlib.ExitStack() as stack:
        batch, size, limit = stack.enter_context(Batch(handle)), 0, FIRST_BATCH
        for name, index in checkpoint._tensors.items():
            dtype, shape, nbytes, tied_to = _core.tensor_info(handle, index)
            if (first := first_names.setdefault(tied_to, name)) != name:
                arrays[name] = arrays[first]
                continue
            if mmap and nbytes >= PAGE:
                arrays[name] = allocator.wrap(name, dtype, shape, _core.Mapping(handle, index))
                continue
            if allocator.cuda and size >= limit:
                batch.start(more_follow=True)
                started.append((batch, size))
                batch, size, limit = stack.enter_context(Batch(handle)), 0, limit * BATCH_GROWTH
            arrays[name] = allocator.empty(name, dtype, shape)
            batch.add_new(index, arrays[name], allocator)
            size += nbytes
        batch.start()
        run_all([*started, (batch, size)], progress)
    return arrays


def load(
    source: Path | Checkpoint,
    device: Any = "cpu",
    *,
    framework: Framework | None = None,
    mmap: bool = False,
    weights_only: bool = True,
    progress: Progress = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Every tensor and value, under its flattened name. Tied tensors stay tied.

    The tensors are PyTorch's if it is installed, else NumPy's. With `mmap`, they map the files of
    a mount, so that every process that does the same shares one copy.
    """
    allocator = Allocator(framework, device)
    if mmap and allocator.cuda:
        raise ValueError("mmap: only tensors on the CPU can map files")
    with opened(source, options) as checkpoint:
        state = read_tensors(checkpoint, allocator, mmap, progress)
        for name in checkpoint.value_names:
            state[name] = checkpoint.value(name, weights_only=weights_only)
        return state


class Filling:
    """A fill() that runs in the background. Dropping it, or leaving its block, cancels it."""

    def __init__(self, pairs: Iterable[tuple[LazyTensor, Any]], progress: Progress) -> None:
        self._progress, self._batches = progress, []
        self._report: Report | None = None
        with contextlib.ExitStack() as stack:
            if requests := list(pairs):
                batch = stack.enter_context(Batch(requests[0][0]._checkpoint._handle))
                for source, target in reversed(requests):
                    batch.handle = source._checkpoint._handle
                    source._add_to(batch, target)
                batch.start()
                self._batches.append((batch, sum(source.nbytes for source, _ in requests)))
            self._stack: contextlib.ExitStack | None = stack.pop_all()

    def wait(self) -> Report:
        """The destinations are filled, and may be used, once this has returned."""
        if self._report is None:
            if self._stack is None:
                raise ValueError("the fill was cancelled, or has failed")
            with self:
                self._report = run_all(self._batches, self._progress)
        return self._report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._stack is not None:
            self._stack.close()
        self._stack, self._batches = None, []


Pairs: TypeAlias = Iterable[tuple[LazyTensor, Any]]


@overload
def fill(pairs: Pairs, *, wait: Literal[True] = True, progress: Progress = None) -> Report: ...
@overload
def fill(pairs: Pairs, *, wait: Literal[False], progress: Progress = None) -> Filling: ...
def fill(pairs: Pairs, *, wait: bool = True, progress: Progress = None) -> Report | Filling:
    """Loads each lazy tensor into the array or buffer beside it, as one plan per checkpoint.

    Where destinations share memory, the last one wins.
    """
    filling = Filling(pairs, progress)
    return filling.wait() if wait else filling
