"""What loads have left in their destinations, so that a later one applies only what has changed."""

from __future__ import annotations

from typing import Any

from . import _core
from ._batch import Batch, Request


class Marks:
    """They speak of this process's memory, so a copy or a pickle has none."""

    def __init__(self) -> None:
        self.handle = _core.marks_new()

    def __reduce__(self) -> tuple[Any, ...]:
        return Marks, ()


class MarkedBatch(Batch):
    """Leaves marks and, if it `follows`, goes on from them."""

    def __init__(self, handle: _core.Handle, marks: Marks, follows: bool) -> None:
        super().__init__(handle)
        self._marks, self._follows = marks, follows
        self._checked = not follows

    def check(self, alone: bool) -> None:
        # One load checks all of its bytes by itself.
        if self._checked or (alone and len(self._loads) == 1 and not self._staged):
            return
        self._checked = True
        loads = [*self._loads.values()]
        for at in self._staged:
            request = Request(*self._requests[at])
            loads.append(load := _core.load_new(self._handles[at]))
            # Nothing will be written, so any address does.
            _core.load_add(load, *request[:3], None, 1, 1 << 62, None, 0, False)
        for load in loads:
            _core.load_mark(load, self._marks.handle, True, True)
            super()._start(load)
            _core.load_wait(load, None)

    def _start(self, load: _core.Load, more_follow: bool = False) -> None:
        _core.load_mark(load, self._marks.handle, self._follows, False)
        super()._start(load, more_follow)
