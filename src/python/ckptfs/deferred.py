"""Lets a framework's own loading code decide what goes where, while ckptfs moves the bytes.

with Recorder() as recorder:
    model.load_weights(recorder.tensors(checkpoint))
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Self

import torch

from . import _core, _watch
from ._arguments import Dims
from ._arrays import HUGE_PAGE, as_torch, plain_types
from ._checkpoint import Checkpoint, LazyTensor
from ._deferred import Cell, Deferred, Session, aten, local, make, unobserved
from ._hooks import hooked
from ._queue import MAX_DIMS, Leaf, Queue, View, over, whole_view
from ._report import Report

__all__ = ["Deferred", "Recorder"]

TINY = 64  # loaders look at the values of scales and the like, so these are read together

Tensor: Any = torch.Tensor
COPY, SET_ITEM = Tensor.copy_, Tensor.__setitem__
# The operator by which each of these functions ends, if it copies at all.
ENDINGS = {COPY: aten.copy_.default} | dict.fromkeys(
    (Tensor.to, Tensor.cuda, Tensor.type_as), aten._to_copy.default
)
# By these a thread wakes another: queues, events, semaphores and futures all use a condition.
HANDOVERS = ("threading:Condition.notify()", "concurrent.futures:ThreadPoolExecutor.submit()")


@functools.lru_cache(4096)
def layout_of(code: int, shape: Dims) -> View | None:
    """None for a tensor that is not deferred."""
    with contextlib.suppress(TypeError):  # reading it raises this again, with its name
        dtype, shape = as_torch("", code, shape)
        return whole_view(shape, dtype) if len(shape) <= MAX_DIMS else None
    return None


class Recorder:
    """Inside its `with` block, copying a deferred tensor only queues a load into the target.

    Loads run in the background. A PyTorch call that could touch a target waits for them, and so
    does leaving the block. Outside the block, a deferred tensor is read whenever it is copied.
    Unless `follow_threads` is false, threads that start inside the block wait likewise, and the
    loads finish before any thread is handed work.
    """

    def __init__(self, *, follow_threads: bool = True) -> None:
        self._follow_threads = follow_threads
        self._session = Session()
        self._queue = self._session.queue
        self._stack = contextlib.ExitStack()
        self._mode: _core.Mode | None = None
        self._offered: list[str] = []  # the names that tensors() has deferred
        self._tiny_bytes = 0  # that it has read unasked

    @property
    def report(self) -> Report:
        """The sum of the loads that have finished."""
        return self._queue.totals.report

    @property
    def eager_bytes(self) -> int:
        """How much of that went to temporary tensors on the CPU, because its values were needed."""
        return self._queue.totals.eager_bytes

    def tensor(self, lazy: LazyTensor) -> torch.Tensor:
        """A deferred tensor in place of `lazy.torch()`."""
        handle = lazy._checkpoint._handle
        code, shape, _, _ = _core.tensor_info(handle, lazy._index)
        if (view := layout_of(code, shape)) is None:
            return lazy.torch()
        whole = make(Cell(self._session, Leaf(view[0], view[3], handle, lazy._index)), view)
        if lazy._size == shape and len(lazy._axes) == len(shape):
            return whole
        start, size = (as_torch(lazy.name, code, it)[1] for it in (lazy._start, lazy._size))
        box = tuple(
            slice(start[d], start[d] + size[d]) if d in lazy._axes else start[d]
            for d in range(len(size))
        )
        part: torch.Tensor = whole[box]
        return part.clone(memory_format=torch.contiguous_format)

    def tensors(
        self, checkpoint: Checkpoint, names: Iterable[str] | None = None, prefix: str = ""
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The named tensors, or all, each with `prefix` before its name. Tiny ones are plain."""
        handle, indexes, session = checkpoint._handle, checkpoint._tensors, self._session
        names = list(checkpoint if names is None else names)
        infos = [_core.tensor_info(handle, indexes[name]) for name in names]
        tiny, helper = {}, Queue(self._queue.totals, eager=True)
        with unobserved():
            for name, (code, shape, nbytes, _) in zip(names, infos, strict=True):
                if nbytes <= TINY and (view := layout_of(code, shape)):
                    tiny[name] = torch.empty(view[0], dtype=view[3], device="cpu")
                    helper.copy(tiny[name], Leaf(view[0], view[3], handle, indexes[name]), view)
            helper.wait()
            self._tiny_bytes += sum(it.nbytes for it in tiny.values())
        for name, (code, shape, _, _) in zip(names, infos, strict=True):
            if name in tiny:
                tensor = tiny.pop(name)
            elif view := layout_of(code, shape):
                tensor = make(Cell(session, Leaf(view[0], view[3], handle, indexes[name])), view)
                self._offered.append(name)
            else:
                tensor = checkpoint[name].torch()
            yield prefix + name, tensor

    def load(
        self, tensor: torch.Tensor, device: Any = "cpu", dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """Like `tensor.to(device, dtype)`, but a deferred tensor gives a new, plain, dense one."""
        if type(tensor) is not Deferred:
            return tensor.to(device=device, dtype=dtype)
        cell, view = tensor._cell, tensor._view
        with unobserved():
            target = torch.empty(view[0], dtype=dtype or view[3], device=device)
            if target.is_meta:
                return target
            if target.is_cpu and target.nbytes > HUGE_PAGE:
                _core.prefer_huge_pages(target.data_ptr(), target.nbytes)
            if cell.storage is not None:
                return target.copy_(over(cell.storage, view))
            self._session.notice_thread()
            self._queue.copy(target, cell.node, view)
            if self._session.thread != threading.get_ident():
                self._queue.wait()
        return target

    def start(self) -> None:
        """Starts all queued loads now. Call it before long work that queues no more."""
        with unobserved():
            self._queue.start()

    def wait(self) -> None:
        """Finishes the queued loads."""
        with unobserved():
            self._queue.wait(more_follow=False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A block for code that PyTorch's functions do not show, such as compiled code."""
        with unobserved():
            self._queue.wait()
        mode = self._mode
        if mode is None or not _watch.pop(mode):
            yield
            return
        thread, self._session.thread = self._session.thread, None
        try:
            yield
        finally:
            self._session.thread = thread
            _watch.push(mode)

    def __enter__(self) -> Self:
        if self._session.thread is not None or local.recording:
            raise RuntimeError("a thread may be inside one Recorder, and a Recorder on one thread")
        if self._follow_threads:
            self._stack.enter_context(_watch.following_threads())
            self._stack.enter_context(hooked(dict.fromkeys(HANDOVERS, self._hand_over)))
        self._mode = _core.Mode(_watch.BLIND, self._call)
        self._stack.enter_context(_watch.watching(self._queue, self._mode))
        self._session.thread, local.recording = threading.get_ident(), True
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._mode, self._session.thread, local.recording = None, None, False
        with self._stack, unobserved():
            if kind is None:
                self._queue.wait(more_follow=False)
            else:
                self._queue.cancel()

    def _hand_over(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The thread that is woken may be older than the block, and so not watched."""
        # Raising here could leave it asleep for ever. Leaving the block raises the failure again.
        with contextlib.suppress(OSError), unobserved():
            self._queue.wait()
        return original(*args, **kwargs)

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """Gets each call of the recording thread that may touch values."""
        # A dispatch mode must see each copy, and may look at its result.
        defers = not torch._C._len_torch_dispatch_stack()
        if defers and not kwargs and len(_watch.queues) == 1:
            if function is COPY and len(args) == 2 and self._record(args[0], args[1]):
                return args[0]
            if function is SET_ITEM and self._record_item(*args):
                return None
        self._session.permitted = ENDINGS.get(function) if defers else None
        try:
            return _watch.guarded_call(function, args, kwargs)
        finally:
            self._session.permitted = None

    def _record(self, target: Any, source: Any) -> bool:
        if type(source) is not Deferred or type(target) not in plain_types():
            return False
        cell = source._cell
        with unobserved():
            return cell.storage is None and self._queue.put(target, cell.node, source._view)

    def _record_item(self, target: Any, index: Any, source: Any) -> bool:
        basic = type(source) is Deferred and _core.Mode.is_basic(index)
        return basic and self._record(target[index], source)
