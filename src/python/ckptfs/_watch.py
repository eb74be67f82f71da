"""Makes a PyTorch call wait if it could touch memory that a queued load has yet to write.

A torch function mode sees every call of its thread, including the `data_ptr()` by which a raw
kernel gets its arguments. A thread that starts during a recording is given such a mode as well.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import _core
from ._deferred import Deferred, local
from ._queue import Queue

Tensor: Any = torch.Tensor


def methods(names: str) -> list[Any]:
    found = [getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch)]
    return [function for function in found if callable(function)]


def getters(names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names.split()]


# These describe a tensor or make a view of it. Any function that is not listed counts as reading.
BLIND = frozenset((
    *getters("T data device dtype grad grad_fn is_cpu is_cuda is_leaf is_meta is_nested "
             "is_quantized is_sparse itemsize layout mT nbytes ndim requires_grad shape _version"),
    *methods("__getitem__ __len__ __hash__ chunk detach dim element_size get_device is_complex "
             "is_contiguous is_floating_point narrow ndimension nelement numel permute select size "
             "split squeeze storage_offset stride t transpose unbind unflatten unsqueeze view"),
))  # fmt: skip
# These touch their arguments' own elements. Other functions may reach all of a storage.
EXACT = frozenset(methods("copy_ fill_ zero_"))
# After these, a tensor's memory can be read without PyTorch.
EXPOSING = frozenset((
    *methods("__array__ __dlpack__ data_ptr numpy storage untyped_storage"),
    *getters("__cuda_array_interface__"),
))  # fmt: skip
SET_DATA = Tensor.data.__set__

queues: tuple[Queue, ...] = ()  # of the recordings that are going on
followers = 0  # how many of them watch new threads
lock = threading.Lock()
outer_profiler: Any = None


def tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, dict):
            yield from tensors_in(value.values())
        elif isinstance(value, slice):
            yield from tensors_in((value.start, value.stop, value.step))


def guard(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> None:
    exposing, exact = function in EXPOSING, function in EXACT
    concerned = [queue for queue in queues if queue.busy or exposing]
    if not concerned:
        return
    with torch._C.DisableTorchFunction():
        if function is Tensor.__setitem__ and _core.Mode.is_basic(args[1]):
            args, exact = (args[0][args[1]], args[2]), True
        for tensor in tensors_in((args, kwargs)):
            if type(tensor) is Deferred:
                continue
            for queue in concerned:
                if exposing:
                    queue.expose(tensor)
                queue.clear_for(tensor, whole_storage=not exact)


def guarded_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    if function == SET_DATA and type(args[1]) is Deferred:
        with torch._C.DisableTorchFunction():
            args = args[0], args[1]._read(shared=True)
    guard(function, args, kwargs)
    return function(*args, **kwargs or {})


WATCHER = _core.Mode(BLIND, guarded_call)


def push(mode: _core.Mode) -> None:
    torch._C._push_on_torch_function_stack(mode)


def pop(mode: _core.Mode) -> bool:
    """Removes the mode if it is the innermost. PyTorch hides it while it handles a call."""
    depth = torch._C._len_torch_function_stack()
    if not depth or torch._C._get_function_stack_at(depth - 1) is not mode:
        return False
    torch._C._pop_torch_function_stack()
    return True


def follow_thread(*event: object) -> None:
    """The profile function of a new thread: its first chance to run code there, and its last."""
    if not local.watched:
        local.watched = True
        push(WATCHER)
    elif not followers and pop(WATCHER):
        local.watched = False
        sys.setprofile(outer_profiler)


@contextlib.contextmanager
def following_threads() -> Iterator[None]:
    global followers, outer_profiler
    with lock:
        if not followers:
            outer_profiler = threading.getprofile()
            threading.setprofile(follow_thread)
        followers += 1
    try:
        yield
    finally:
        with lock:
            followers -= 1
            if not followers:
                threading.setprofile(outer_profiler)


@contextlib.contextmanager
def watching(queue: Queue, mode: _core.Mode) -> Iterator[None]:
    global queues
    with lock:
        queues = (*queues, queue)
    push(mode)
    try:
        yield
    finally:
        with lock:
            queues = tuple(it for it in queues if it is not queue)
        if not pop(mode):
            raise RuntimeError("a torch function mode that was entered in a Recorder outlives it")
