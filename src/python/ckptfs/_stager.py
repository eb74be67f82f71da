"""The Writer as dcp.async_save's stager.

PyTorch would copy the whole state before it plans. Here its thread plans on the tensors themselves
while the caller waits, so only what this rank is to write is copied, and past the bound it can go
to the disk.
"""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed._state_dict_utils import _offload_state_dict_to_cpu

from . import _core
from ._arguments import WriteOptions, encode_options
from ._pack import Pack

# A program makes a new Writer for each step, so they share these. By process, bound and options.
_stagings: dict[object, _core.Staging] = {}


class Handover:
    """The time for which async_save's thread may read the caller's tensors."""

    def __init__(self) -> None:
        self.over = threading.Event()
        self.withdrawn = False
        self._caller, self._threads = threading.current_thread(), set(threading.enumerate())

    def is_for_this_thread(self) -> bool:
        return not self.over.is_set() and threading.current_thread() is not self._caller

    def wait(self) -> None:
        """Nothing tells a writer that the planning has failed, but the new thread then ends."""
        threads = [it for it in threading.enumerate() if not it.daemon and it not in self._threads]
        try:
            while not self.over.wait(0.05) and any(it.is_alive() for it in threads):
                pass
        finally:
            self.withdrawn = not self.over.is_set()

    def check(self) -> None:
        if self.withdrawn:
            raise RuntimeError("async_save was interrupted before its tensors were copied")


class Lent(dict[str, Any]):
    handover: Handover

    def __reduce__(self) -> tuple[Any, ...]:
        """For a saving process, which shares the memory of what it is sent."""
        copied = copy.deepcopy(_offload_state_dict_to_cpu(dict(self), type_check=False))
        self.handover.check()
        self.handover.over.set()
        return dict, (copied,)


class Stager:
    _synchronize_after_execute = should_synchronize_after_execute = True

    def __init__(self, limit: int | str | None, options: Mapping[str, Any]) -> None:
        self._staged_by = (
            None if limit is None else str(limit),
            encode_options(options, WriteOptions),
        )
        _core.staging_new(*self._staged_by)  # checks them
        self._awaited: Handover | None = None  # by the caller
        self._offered: Handover | None = None  # to write_data()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_awaited": None, "_offered": None}

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        # The other thread has other current streams.
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            for device in range(torch.cuda.device_count()):
                stream = torch.cuda.current_stream(device)
                if device == torch.cuda.current_device() or stream.cuda_stream:
                    stream.synchronize()
        lent = Lent(state_dict)
        lent.handover = self._awaited = self._offered = Handover()
        return lent

    def synchronize_staging(self) -> None:
        if handover := self._awaited:
            handover.wait()

    def close(self) -> None:
        """Frees the memory that Writers keep for async_save, once no save is using it."""
        _stagings.clear()

    def _take_handover(self) -> Handover | None:
        """None under dcp.save, even if an async_save has failed before it took its own."""
        handover, self._offered = self._offered, None
        return handover if handover and handover.is_for_this_thread() else None

    def _write_staged(self, pack: Pack, handover: Handover, path: Any, *part: int) -> Any:
        key = os.getpid(), repr(self._staged_by)
        staging = _stagings.get(key) or _stagings.setdefault(
            key, _core.staging_new(*self._staged_by)
        )
        writing = pack.start(path, staging, *part)
        writing.wait_copied()
        handover.check()
        handover.over.set()
        return writing
