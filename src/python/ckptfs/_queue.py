"""Loads that run in the background while more are added, and the memory that they will write."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
from typing import NamedTuple, TypeAlias

import torch

from . import _core
from ._arguments import Dims
from ._arrays import dtype_code, hold, holds_its_values, in_values
from ._batch import raw_stream, wait_for_pinned
from ._report import Report, Tally

# Two batches keep the workers busy. While both run, the next one grows.
MOST_RUNNING = 2
FIRST_BATCH_BYTES, BATCH_BYTES = 32 << 20, 128 << 20
REQUEST_BYTES = 16 << 10  # what a request counts for besides its size
LEAST_PIECE = 32 << 10

# ckptfs rounds these as PyTorch does. From float64, PyTorch rounds twice on some devices.
CASTS = frozenset((torch.float32, torch.float16, torch.bfloat16))
MAX_DIMS = 15

# The shape, strides, storage offset and dtype of a view. It is a plain tuple for speed.
View: TypeAlias = tuple[Dims, Dims, int, torch.dtype]
Box: TypeAlias = tuple[Dims, Dims, Dims]  # the start, the size, and the target's strides in bytes


class Leaf(NamedTuple):
    """A checkpoint's tensor, as PyTorch would hold it."""

    shape: Dims
    dtype: torch.dtype
    handle: _core.Handle
    tensor: int


class Joined(NamedTuple):
    """The row-major array that views make when they are cast and laid end to end along `dim`."""

    shape: Dims
    dtype: torch.dtype
    dim: int
    parts: list[tuple[Leaf | Joined, View]]


Node: TypeAlias = Leaf | Joined


@functools.lru_cache(4096)
def whole_view(shape: Dims, dtype: torch.dtype) -> View:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return shape, tuple(reversed(strides)), 0, dtype


def over(storage: torch.UntypedStorage, view: View) -> torch.Tensor:
    shape, strides, offset, dtype = view
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def new_storage(node: Node) -> torch.UntypedStorage:
    """Takes memory only for the pages that are written."""
    return torch.empty(node.shape, dtype=node.dtype, device="cpu").untyped_storage()


class Route(NamedTuple):
    """How a view gets into a target, wherever in memory that lies."""

    box: Box | None  # None if the view is no box, or is empty
    request: Box  # the same, as the library counts
    shape: Dims
    strides: Dims  # the target's, for the view's dimensions
    width: int
    cast: int
    nbytes: int


@functools.lru_cache(4096)  # a model's layers and experts are alike
def route_of(
    whole: Dims, stored: torch.dtype, view: View, to: Dims, to_strides: Dims, wanted: torch.dtype
) -> Route | None:
    """None if the copy would broadcast, or needs a cast that is left to PyTorch."""
    shape, strides, offset, dtype = view
    if wanted is not dtype and not (dtype is stored and dtype in CASTS and wanted in CASTS):
        return None
    extra, width = len(to) - len(shape), wanted.itemsize
    if extra < 0 or to != (1,) * extra + shape or len(to) > MAX_DIMS:
        return None
    to_strides, code = to_strides[extra:], dtype_code(stored)
    box = _core.view_box(
        whole, stored.itemsize, shape, strides, offset, dtype.itemsize, to_strides, width
    )
    start, size, byte_strides = box or ((), (), ())
    request = in_values(start, code), in_values(size, code), byte_strides
    cast = 0 if wanted is dtype else dtype_code(wanted)
    return Route(box, request, shape, to_strides, width, cast, math.prod(shape) * width)


def is_loadable(tensor: torch.Tensor) -> bool:
    return holds_its_values(tensor) and tensor.layout is torch.strided and not tensor.is_nested


def region_of(tensor: torch.Tensor, whole_storage: bool) -> tuple[int, Dims, Dims, int]:
    if whole_storage:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), (storage.nbytes(),), (1,), 1
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize


class Totals(Tally):
    """What a queue and its helpers have done. Their loads overlap, so time is by the clock."""

    def __init__(self) -> None:
        super().__init__(None)
        self.eager_bytes = 0
        self._began = time.perf_counter()
        self._lock = threading.Lock()

    def count(self, report: Report, eager: bool) -> None:
        with self._lock:
            self.add(report)
            self.report = self.report._replace(seconds=time.perf_counter() - self._began)
            self.eager_bytes += report.bytes * eager


class Queue:
    """Threads may share it. Its callers have turned `__torch_function__` off."""

    def __init__(self, totals: Totals, eager: bool = False) -> None:
        self.totals, self._eager = totals, eager
        self.busy = False
        self.marks: _core.Marks | None = None  # that its loads leave
        self.follows = False  # they go on from those, and are few, since each is all or nothing
        self._lock = threading.RLock()
        self._pending = _core.regions_new()
        self._exposed: _core.Regions | None = None
        self._running: list[_core.Load] = []
        self._failure: BaseException | None = None
        self._all_exposed = False
        self._new_batch()
        self._unoffered = BATCH_BYTES - FIRST_BATCH_BYTES

    def _new_batch(self) -> None:
        self._loads: dict[_core.Handle, _core.Load] = {}
        self._streams: set[tuple[int, int]] = set()
        self._targets: list[torch.Tensor] = []
        self._unoffered = 0

    def copy(self, target: torch.Tensor, node: Node, view: View) -> None:
        """Like put(), but reads at once what cannot be loaded in place."""
        if not self.put(target, node, view):
            values = self.read(node, view)
            if values is None:
                values = over(self.read_whole(node), view)
            self.clear_for(target, whole_storage=False)
            target.copy_(values)

    def put(self, target: torch.Tensor, node: Node, view: View) -> bool:
        """Queues `target.copy_(view)`. False if PyTorch must do it, after what was queued."""
        if not is_loadable(target) or (target.requires_grad and torch.is_grad_enabled()):
            return False
        route = route_of(node.shape, node.dtype, view, target.shape, target.stride(), target.dtype)
        if route is None:
            return False
        if route.box is None:
            pieces = target.as_strided(view[0], route.strides)
            return not route.nbytes or self._put_pieces(pieces, node, view)
        if type(node) is Leaf:
            return self._add(target, node, route)
        assert type(node) is Joined
        return view[3] is node.dtype and self._put_parts(target, node, *route.box)

    def _put_pieces(self, target: torch.Tensor, node: Node, view: View) -> bool:
        """Takes apart a view such as one of interleaved heads, if that gives a few large boxes."""
        shape, strides, offset, dtype = view
        sizes, outer = list(shape), []
        for dim in sorted(range(len(shape)), key=strides.__getitem__, reverse=True):
            sizes[dim] = 1
            outer.append(dim)
            if math.prod(sizes) * dtype.itemsize < LEAST_PIECE or not target.stride(dim):
                break
            first, to = (tuple(sizes), strides, offset, dtype), (target.stride(), target.dtype)
            route = route_of(node.shape, node.dtype, first, first[0], *to)
            if route and route.box:
                for at in itertools.product(*(range(shape[d]) for d in outer)):
                    piece, start = target, offset
                    for d, i in zip(outer, at, strict=True):
                        piece, start = piece.narrow(d, i, 1), start + i * strides[d]
                    if not self.put(piece, node, (tuple(sizes), strides, start, dtype)):
                        return False
                return True
        return False

    def _put_parts(
        self, target: torch.Tensor, node: Joined, start: Dims, size: Dims, byte_strides: Dims
    ) -> bool:
        if target.dtype is not node.dtype and any(v[3] is not node.dtype for _, v in node.parts):
            return False  # each cast must round
        if 0 in byte_strides:
            return False
        target = target.as_strided(size, [it // target.itemsize for it in byte_strides])
        if not size:
            self.copy(target, *node.parts[0])
            return True
        dim, end = node.dim, 0
        for part, (shape, strides, offset, dtype) in node.parts:
            begin, end = end, end + shape[dim]
            first, last = max(begin, start[dim]), min(end, start[dim] + size[dim])
            if first < last:
                offset += sum(map(int.__mul__, start, strides))
                offset += (first - begin - start[dim]) * strides[dim]
                piece = target.narrow(dim, first - start[dim], last - first)
                self.copy(piece, part, (tuple(piece.shape), strides, offset, dtype))
        return True

    def _add(self, target: torch.Tensor, node: Leaf, route: Route) -> bool:
        (storage, address, capacity), device = hold(target), target.get_device()
        _, request, shape, strides, width, cast, nbytes = route
        with self._lock:
            if self._unoffered >= BATCH_BYTES and not self.follows:
                self._offer()
            while self._failure or not _core.regions_add(
                self._pending, address, shape, strides, width, True
            ):
                self.wait()
            self.busy = True
            load = self._loads.get(node.handle)
            if load is None:
                load = self._loads[node.handle] = _core.load_new(node.handle)
            start, size, byte_strides = request
            try:
                _core.load_add(
                    load, node.tensor, start, size, storage, address, capacity, byte_strides, cast,
                    device >= 0,
                )  # fmt: skip
            except ValueError:  # PyTorch has its own words, or its own way
                return False
            self._targets.append(target)
            if device >= 0:
                self._streams.add((device, raw_stream(device)))
            self._unoffered += nbytes + REQUEST_BYTES
            if self._all_exposed or (
                self._exposed and _core.regions_meet(self._exposed, address, shape, strides, width)
            ):
                self.wait()
        return True

    def _offer(self) -> None:
        """Starts the batch, unless enough are running."""
        self._unoffered = 0
        self._reap([load for load in self._running if _core.load_done(load)])
        if len(self._running) < MOST_RUNNING:
            self._start(more_follow=True)

    def _start(self, more_follow: bool) -> None:
        try:
            wait_for_pinned(self._targets)
            torch.autograd.graph.increment_version(self._targets)
            for load in self._loads.values():
                for stream in self._streams:
                    _core.load_after_stream(load, *stream)
                if self.marks:
                    _core.load_mark(load, self.marks, self.follows, False)
                _core.load_start(load, more_follow)
                self._running.append(load)
        except BaseException as failure:
            self.cancel(failure)
            raise
        self._new_batch()

    def _reap(self, loads: list[_core.Load]) -> None:
        try:
            for load in loads:
                self.totals.count(Report(*_core.load_wait(load, None)), self._eager)
                self._running.remove(load)
        except BaseException as failure:
            self.cancel(failure)
            raise

    def start(self) -> None:
        with self._lock:
            self._start(more_follow=False)

    def wait(self, more_follow: bool = True) -> None:
        """Finishes every load. A failure is raised again by each later call."""
        with self._lock:
            if self._failure:
                raise self._failure
            if self.busy:
                self._start(more_follow)
                self._reap(self._running[:])
                self._pending, self.busy = _core.regions_new(), False

    def cancel(self, failure: BaseException | None = None) -> None:
        """Stops the loads. Nothing writes to their targets afterwards."""
        with self._lock:
            for load in self._running:
                _core.load_stop(load)
            self._running, self._failure = [], failure
            self._new_batch()
            self.busy = failure is not None

    def clear_for(self, tensor: torch.Tensor, whole_storage: bool) -> None:
        """Waits if a load is yet to write to the tensor, or may be."""
        if not self.busy or tensor.is_meta:
            return
        with self._lock:
            known = is_loadable(tensor) and tensor.ndim <= MAX_DIMS
            if not known or _core.regions_meet(self._pending, *region_of(tensor, whole_storage)):
                self.wait()

    def expose(self, tensor: torch.Tensor) -> None:
        """From now on its storage may be read unseen, so loads into it finish at once."""
        if is_loadable(tensor):
            with self._lock:
                self._exposed = self._exposed or _core.regions_new()
                _core.regions_add(self._exposed, *region_of(tensor, whole_storage=True), False)

    def expose_all(self) -> None:
        with self._lock:
            self._all_exposed = True
            self.wait()

    def read(self, node: Node, view: View) -> torch.Tensor | None:
        """Reads a view that is a box, and nothing around it.

        The result has the view's strides and alignment, since a sum's rounding depends on them.
        """
        values, helper = over(new_storage(node), view), Queue(self.totals, eager=True)
        whole = helper.put(values, node, view)
        helper.wait()
        return values if whole else None

    def read_whole(self, node: Node) -> torch.UntypedStorage:
        values = self.read(node, whole_view(node.shape, node.dtype))
        assert values is not None
        return values.untyped_storage()
