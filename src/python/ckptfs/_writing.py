"""A pack that the library's threads are writing."""

from __future__ import annotations

from typing import Any

from . import _core
from ._arguments import Progress, as_callback


class Writing:
    """Dropping it cancels the work and waits. One thread may finish it while others wait."""

    def __init__(self, handle: _core.Writing, sources: list[Any]) -> None:
        self._handle, self._sources = handle, sources

    def wait_copied(self, steady_too: bool = True) -> None:
        """It returns after a failure too, which finish() raises."""
        _core.writing_wait_copied(self._handle, steady_too)
        if steady_too:  # a state dict's temporary tensors need not wait for the disk
            self._sources.clear()

    def cancel(self) -> None:
        """Returns once nothing reads the sources."""
        _core.writing_cancel(self._handle)
        self.wait_copied()

    def finish(self, progress: Progress = None) -> None:
        _core.writing_finish(self._handle, as_callback(progress))
