"""A load that the ranks of a process group make together.

The ranks meet again and again, and each time a rank brings its wishes, or says that it has ended,
or that it has failed. One that has ended comes back until all have. So they need not load alike,
and a failure reaches every rank at the next meeting.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import hashlib
import pickle
import time
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from . import _core
from ._arguments import Callback, Dims
from ._arrays import F4, Allocator, dtype_code, torch_dtype
from ._batch import Batch, Request
from ._checkpoint import Checkpoint
from ._division import Box, Key, Piece, Wanted, Window, divide
from ._peers import Failure
from ._report import Report, Tally

READ_AHEAD = 3  # windows
U8 = _core.dtype_parse("U8")
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
VIEW = {"select", "exclude", "strip", "rename", "recipe", "dtype", "keep", "assets"}

Targets = dict[Key, list[tuple[Box, Any]]]


class Wishes(NamedTuple):
    boxes: bytes  # pickled, so that equal ones are quickly told
    cuda: bool


class Team:
    """Leaving its block with an exception tells the other ranks."""

    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group: {group!r} is not a process group that this rank is in")
        self.group, self.rank, self.view = group, group.rank(), b""
        self.failure: BaseException | None = None  # after which there are no more meetings

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error:
            self.give_up(error)
        self.failure = None  # its traceback holds buffers

    def give_up(self, error: BaseException) -> None:
        if not self.failure:
            with contextlib.suppress(Exception):
                self.meet(Failure.of(error))
        self.failure = error

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        """After a failure in here the ranks are out of step, or all know of it."""
        if self.failure:  # a module's loading code has swallowed it
            raise self.failure
        try:
            yield
        except BaseException as error:
            self.failure = error
            raise

    def meet(self, own: object = None) -> list[Any]:
        said: list[Any] = [None] * self.group.size()
        with self.talking():
            dist.all_gather_object(said, own, self.group)
            for rank, it in enumerate(said):
                if isinstance(it, Failure):
                    raise it.error(rank)
        return said

    def begin(self, checkpoint: Checkpoint) -> None:
        names = list(_core.tensor_names(checkpoint._handle))
        options = sorted((it for it in checkpoint._options if it[0] in VIEW), key=itemgetter(0))
        self.view = hashlib.sha256(ascii((options, names)).encode()).digest()
        versions = self.meet(_core.stamp(checkpoint._handle))
        if others := [rank for rank, it in enumerate(versions) if it != versions[0]]:
            self.failure = OSError(
                errno.ESTALE,
                f"{checkpoint.path}: ranks 0 and {others[0]} of the group have opened different "
                "paths, or different versions or copies of the files there",
            )
            raise self.failure

    def batch(self, handle: _core.Handle) -> Batch:
        return SharedBatch(handle, self)

    def end(self) -> None:
        while any(wishes := self.meet()):
            Exchange(self, wishes, None, {}).run(None)

    def load(self, handle: _core.Handle, targets: Targets, progress: Callback | None) -> Report:
        boxes = [(key, box) for key, its in targets.items() for box, _ in its]
        cuda = any(tensor.is_cuda for its in targets.values() for _, tensor in its)
        wishes = self.meet(Wishes(pickle.dumps(boxes), cuda))
        try:
            return Exchange(self, wishes, handle, targets).run(progress)
        except BaseException as error:
            self.give_up(error)
            raise


class Exchange:
    """Each rank reads its windows and broadcasts them, and takes what it wants of every window."""

    def __init__(
        self, team: Team, wishes: list[Wishes | None], handle: Any, targets: Targets
    ) -> None:
        self.team, self.handle, self.targets = team, handle, targets
        self.done = 0
        alike = collections.defaultdict(set)
        for rank, it in enumerate(wishes):
            if it:
                alike[it.boxes].add(rank)
        wants: dict[Key, Wanted] = collections.defaultdict(lambda: collections.defaultdict(set))
        for boxes, ranks in alike.items():
            for key, box in pickle.loads(boxes):
                wants[key][box] |= ranks
        self.alone, self.windows = divide(wants, team.rank)
        backends = dist.get_backend_config(team.group)
        all_cuda = all(it and it.cuda for it in wishes) and "cuda:nccl" in backends
        self.device = "cuda" if all_cuda or "cpu:" not in backends else "cpu"

    def parts(self, piece: Piece) -> Iterator[tuple[Box, Any]]:
        """Each box of the piece that this rank wants, with its destination."""
        for box, tensor in self.targets.get(piece.key, ()):
            if both := box.meet(piece.box):
                yield both, tensor if both == box else tensor[both.within(box)]

    def start(self, stack: contextlib.ExitStack, parts: list[tuple[Key, Box, Any]]) -> Batch:
        batch = stack.enter_context(Batch(self.handle))
        for key, box, tensor in parts:
            batch.add(key.tensor, box.start, box.size, tensor)
        batch.start()
        return batch

    def buffer_for(self, windows: list[Window]) -> Any:
        size = max((it.nbytes for it in windows), default=0)
        return Allocator("torch", self.device).empty("", U8, (size,))

    @torch.inference_mode()  # in which any tensor may be written
    def take(self, window: Window, buffer: Any) -> None:
        for piece, data in laid_out(window, buffer):
            for box, tensor in self.parts(piece):
                part = data if box == piece.box else data[box.within(piece.box)]
                bits = BITS.get(part.itemsize) if part.dtype == tensor.dtype else None
                (tensor.view(bits) if bits else tensor).copy_(part.view(bits) if bits else part)
                self.done += tensor.nbytes

    def broadcast(self, turn: int, own: Any, inbox: Any) -> None:
        """A rank that fails to take its parts must still go on to the end, or the others wait."""
        team, failure = self.team, None
        for reader, windows in self.windows.items():
            if turn >= len(windows):
                continue
            buffer = (own if reader == team.rank else inbox)[: windows[turn].nbytes]
            with team.talking():
                dist.broadcast(buffer, dist.get_global_rank(team.group, reader), team.group)
            try:
                self.take(windows[turn], buffer)
            except BaseException as error:
                failure = failure or error
        if failure:
            raise failure

    def run(self, progress: Callback | None) -> Report:
        began, tally, own = time.monotonic(), Tally(None), self.windows.get(self.team.rank, [])
        tensors = [tensor for its in self.targets.values() for _, tensor in its]
        total = sum(tensor.nbytes for tensor in tensors)

        def show(further: int = 0, _: int = 0) -> object:
            return progress and progress(self.done + further, total)

        with contextlib.ExitStack() as stack, torch.no_grad():
            inbox = self.buffer_for([it for its in self.windows.values() for it in its])
            buffers = [self.buffer_for(own[i::READ_AHEAD]) for i in range(READ_AHEAD)]

            def read(turn: int) -> Batch:
                pieces = laid_out(own[turn], buffers[turn % READ_AHEAD])
                return self.start(stack, [(*piece, data) for piece, data in pieces])

            reads = collections.deque(map(read, range(min(len(own), READ_AHEAD))))
            parts = [(piece.key, *it) for piece in self.alone for it in self.parts(piece)]
            alone = self.start(stack, parts) if parts else None
            for turn in range(max(map(len, self.windows.values()), default=0)):
                if reads:
                    with reads.popleft() as batch:
                        tally.add(batch.run(lambda *_: show()))
                self.team.meet()
                self.broadcast(turn, buffers[turn % READ_AHEAD], inbox)
                if turn + READ_AHEAD < len(own):
                    reads.append(read(turn + READ_AHEAD))
                show()
            if alone:
                tally.add(alone.run(show))
            for device in {tensor.get_device() for tensor in tensors if tensor.is_cuda}:
                torch.cuda.current_stream(device).synchronize()
        return tally.report._replace(bytes=total, seconds=time.monotonic() - began)


def laid_out(window: Window, buffer: Any) -> Iterator[tuple[Piece, Any]]:
    for piece, at in window.pieces:
        data = buffer[at : at + piece.nbytes].view(torch_dtype(piece.key.dtype))
        yield piece, data.view(piece.box.size)


class SharedBatch(Batch):
    """Leaves to the group the requests of the first turn that fill plain PyTorch tensors."""

    def __init__(self, handle: _core.Handle, team: Team) -> None:
        super().__init__(handle)
        self._team, self._unrun = team, _core.load_new(handle)
        self._plain: dict[int, Any] = {}
        self._targets: Targets = collections.defaultdict(list)

    def add_dense(self, indexes: list[int], starts: list[Dims | None], targets: list[Any]) -> bool:
        return False

    def add_tensor(
        self, index: int, start: Dims | None, size: Dims | None, tensor: Any, dtype: int
    ) -> None:
        self._plain[len(self._requests)] = tensor
        super().add_tensor(index, start, size, tensor, dtype)

    def _hand_over(self, at: int, turn: int, load: _core.Load) -> None:
        request, tensor = Request(*self._requests[at]), self._plain.get(at)
        dtype, shape, _, tied_to = _core.tensor_info(self.handle, request.tensor)
        if turn or tensor is None or not tensor.numel() or dtype_code(tensor.dtype) == F4:
            super()._hand_over(at, turn, load)
            return
        super()._hand_over(at, turn, self._unrun)  # which checks it
        start = request.start or (0,) * len(shape)
        stop = tuple(a + n for a, n in zip(start, request.size or shape, strict=True))
        key = Key(self._team.view, tied_to, dtype, torch_dtype(dtype).itemsize)
        self._targets[key].append((Box(start, stop), tensor))

    def run(self, progress: Callback | None = None) -> Report:
        self.plan()
        tally = Tally(progress)
        tally.add(self._team.load(self.handle, self._targets, tally.callback()))
        tally.add(super().run(tally.callback()))
        return tally.report
