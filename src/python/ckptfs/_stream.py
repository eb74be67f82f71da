"""Iterating over a checkpoint's tensors while the next ones load."""

from __future__ import annotations

import collections
import hashlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self, Unpack

from . import _core
from ._arguments import Options, Path, Progress, as_callback
from ._arrays import Allocator, Framework
from ._batch import Batch, raw_stream
from ._checkpoint import Checkpoint, opened

# Each load costs about a millisecond of the link, so they are few and large. Two keep it busy.
MOST_RUNNING = 2
BATCH_SHARE = 2  # of the bytes that may be read ahead
BATCH_TENSORS = 4096

# What a batch can fail with through the fault of one tensor. PyTorch's are RuntimeErrors.
FAULTS = (OSError, ValueError, TypeError, MemoryError, RuntimeError)


class Started(NamedTuple):
    batch: Batch
    arrays: list[Any]
    cuda_stream: Any  # the one that the arrays were allocated on


class Prefetcher:
    """Keeps loads running ahead of a position. They run in the library: there is no thread here."""

    def __init__(self, checkpoint: Checkpoint, allocator: Allocator, bound: int) -> None:
        self.handle, self.allocator, self.bound = checkpoint._handle, allocator, bound
        self.names, self.indexes = list(checkpoint), list(checkpoint._tensors.values())
        self.sizes = [_core.tensor_info(self.handle, index)[2] for index in self.indexes]
        self.singly_until = 0  # so that an error comes at its own position
        self.seek(0)

    def seek(self, position: int) -> None:
        """Drops whatever was read ahead."""
        self.pid = os.getpid()
        self.position = self.queued = position
        self.running: collections.deque[Started] = collections.deque()
        self.ready: list[Any] = []  # reversed
        self.ready_stream: Any = None
        self.bytes_ahead = 0
        self.following: tuple[int, int] | None = None

    def take(self, position: int) -> Any:
        if (position, os.getpid()) != (self.position, self.pid):
            self.seek(position)
        try:
            while not self.ready:
                self.wait()
            array = self.ready.pop()
            self.position, self.bytes_ahead = position + 1, self.bytes_ahead - self.sizes[position]
            if self.allocator.cuda and self.cuda_stream() != self.ready_stream:
                array.record_stream(sys.modules["torch"].cuda.current_stream(array.device))
            self.top_up()
        except BaseException:
            self.seek(position)
            raise
        return array

    def wait(self) -> None:
        """Makes the next batch ready, or arranges to try its tensors one by one."""
        position = self.position
        try:
            if not self.running:
                self.start_following()
            self.top_up(asked=self.sizes[position])
            self.running[0].batch.run()
        except FAULTS:
            end = position + len(self.running[0].arrays) if self.running else self.next_batch()[0]
            if end == position + 1:
                raise
            self.singly_until = end
            self.seek(position)
        else:
            _, self.ready, self.ready_stream = self.running.popleft()
            self.ready.reverse()

    def top_up(self, asked: int = 0) -> None:
        """The bytes of a tensor that has been `asked` for are not ahead."""
        while (
            self.singly_until <= self.queued < len(self.names)
            and len(self.running) < MOST_RUNNING
            and self.bytes_ahead - asked + self.next_batch()[1] <= self.bound
        ):
            try:
                self.start_following()
            except FAULTS:
                self.singly_until, self.following = self.next_batch()[0], None

    def next_batch(self) -> tuple[int, int]:
        """Its end and its size."""
        if self.following is None:
            first = self.queued
            end, size = first + 1, self.sizes[first]
            last = end if first < self.singly_until else min(first + BATCH_TENSORS, len(self.sizes))
            limit = self.bound // BATCH_SHARE
            while end < last and size + self.sizes[end] <= limit:
                end, size = end + 1, size + self.sizes[end]
            self.following = end, size
        return self.following

    def start_following(self) -> None:
        end, size = self.next_batch()
        batch, arrays = Batch(self.handle), []
        for position in range(self.queued, end):
            index = self.indexes[position]
            dtype, shape, _, _ = _core.tensor_info(self.handle, index)
            arrays.append(self.allocator.empty(self.names[position], dtype, shape))
            batch.add_new(index, arrays[-1], self.allocator)
        batch.start(more_follow=end < len(self.names))
        self.running.append(Started(batch, arrays, self.cuda_stream()))
        self.queued, self.bytes_ahead, self.following = end, self.bytes_ahead + size, None

    def cuda_stream(self) -> Any:
        return raw_stream(self.allocator.device.index) if self.allocator.cuda else None


class Stream(Iterator[tuple[str, Any]]):
    """Yields (name, tensor). Reading starts with the first, and stops when this is dropped."""

    def __init__(
        self, checkpoint: Checkpoint, allocator: Allocator, prefetch: int, progress: Progress
    ) -> None:
        self._names = list(checkpoint)
        self._prefetcher: Prefetcher | None
        self._prefetcher = Prefetcher(checkpoint, allocator, prefetch)
        self._sizes = self._prefetcher.sizes
        self._position, self._done, self._total = 0, 0, sum(self._sizes)
        self._report = as_callback(progress)
        self._busy = threading.Lock()

    def __len__(self) -> int:
        return len(self._names) - self._position

    def __next__(self) -> tuple[str, Any]:
        # Waiting for the lock could hang a forked child.
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("the stream is in use by another thread")
        try:
            position = self._position
            if position == len(self._names):
                raise StopIteration
            if self._prefetcher is None:
                raise ValueError("the stream is closed")
            array = self._prefetcher.take(position)
            done = self._done + self._sizes[position]
            if self._report:
                self._report(done, self._total)
            self._position, self._done = position + 1, done
            if self._position == len(self._names):
                self.close()
            return self._names[position], array
        finally:
            self._busy.release()

    def state_dict(self) -> dict[str, Any]:
        """Where the stream stands, as plain data."""
        layout = repr((self._names, self._sizes)).encode()
        return {"position": self._position, "tensors": hashlib.sha256(layout).hexdigest()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from where a stream of the same tensors stood."""
        position = state["position"]
        if state["tensors"] != self.state_dict()["tensors"] or not 0 <= position <= len(
            self._names
        ):
            raise ValueError("the state is that of a stream of other tensors")
        self._position, self._done = position, sum(self._sizes[:position])

    def close(self) -> None:
        self._prefetcher = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def stream(
    source: Path | Checkpoint,
    device: Any = "cpu",
    *,
    prefetch: int = 1 << 30,
    pin_memory: bool = False,
    framework: Framework | None = None,
    progress: Progress = None,
    **options: Unpack[Options],
) -> Stream:
    """Each tensor in stored order, in memory of its own, with up to `prefetch` bytes read ahead."""
    allocator = Allocator(framework, device, pin_memory)
    with opened(source, options) as checkpoint:
        return Stream(checkpoint, allocator, prefetch, progress)
