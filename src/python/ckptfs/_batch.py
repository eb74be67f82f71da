"""One load of the C library, with Python's arrays as its destinations."""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from . import _core
from ._arguments import Callback, Dims
from ._arrays import (
    Allocator,
    dtype_code,
    has_own_memory,
    hold,
    holds_its_values,
    in_values,
    instance_of,
    interface_of,
    is_torch,
    loaded_plain_types,
)
from ._overlap import Footprint, clusters, footprint, turns
from ._report import Report, Tally


def raw_stream(device: int) -> int:
    """PyTorch's current stream as the driver knows it. Making a Stream takes far longer."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(device)  # type: ignore[no-any-return]


def wait_for_pinned(tensors: list[Any]) -> None:
    """Copies that are queued on the current stream may still be using pinned tensors."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() and any(tensor.is_pinned() for tensor in tensors if tensor.is_cpu):
        cuda.current_stream().synchronize()


class Request(NamedTuple):
    """The arguments of load_add(). Batch keeps them as plain tuples, which are made faster."""

    tensor: int
    start: Dims | None
    size: Dims | None
    owner: Any
    address: int
    capacity: int
    strides: Dims | None
    dtype: int
    cuda: bool


class Batch:
    """Requests that run as one plan. Dropping the batch cancels it and waits.

    A box is a start and a size, both None for a whole tensor. The caller has checked that each
    destination fits its box. Where destinations share bytes, the first request stands: they are
    written in turns, from the last to the first.
    """

    def __init__(self, handle: _core.Handle) -> None:
        self.handle = handle  # of the requests that follow
        self._loads = {(0, handle): _core.load_new(handle)}  # by turn and checkpoint
        # One item for each destination that may overlap another.
        self._requests: list[tuple[Any, ...]] = []
        self._handles: list[_core.Handle] = []
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._prints: dict[int, Footprint] = {}  # of those that are strided
        self._staged: dict[int, int] = {}  # the turns of those that PyTorch must fill
        self._tensors: list[Any] = []
        self._zeros: list[Any] = []
        self._later: list[Callable[[], Report]] = []
        self._devices: set[int] = set()
        self._cupy_devices: set[int] = set()
        self._streams_known = True
        self._planned = self._started = False

    def add(self, index: int, start: Dims | None, size: Dims | None, target: Any) -> None:
        if not is_torch(target):
            self._add_array(index, start, size, target)
        elif holds_its_values(target):
            self.add_tensor(index, start, size, target, dtype_code(target.dtype))
        else:
            self.add_staged(index, start, size, target)

    def add_new(self, index: int, array: Any, allocator: Allocator) -> None:
        """The same for a whole tensor into an array fresh from `allocator`, with less to check."""
        if allocator.framework == "numpy":
            self._add_array(index, None, None, array)
            return
        load, address, cuda = self._loads[0, self.handle], array.data_ptr(), allocator.cuda
        _core.load_add(load, index, None, None, array, address, array.nbytes, None, 0, cuda)
        if cuda:
            self._devices.add(allocator.device.index)

    def add_dense(self, indexes: list[int], starts: list[Dims | None], targets: list[Any]) -> bool:
        """Plans a whole batch at once, if it is the usual one: of dense tensors that lie apart.

        Otherwise it adds nothing and returns False. Each box has its target's shape.
        """
        if not targets or not loaded_plain_types().issuperset(map(type, targets)):
            return False
        devices = _core.load_add_dense(self._loads[0, self.handle], indexes, starts, targets)
        if devices is not None:
            self._devices, self._tensors, self._planned = devices, targets, True
        return self._planned

    def add_staged(self, index: int, start: Dims | None, size: Dims | None, tensor: Any) -> None:
        """Fills the tensor through PyTorch's copy_()."""
        if tensor.is_meta:
            raise self._error(index, "is on the meta device")
        self._staged[len(self._requests)] = 0
        address = tensor.data_ptr() if has_own_memory(tensor) else 0
        request = index, start, size, tensor, address, 0, None, 0, False
        if address:
            self._add_strided(request, tensor, byte_strides(tensor))
        else:
            self._add(request, 0, 0)

    def add_later(self, load: Callable[[], Report]) -> None:
        """A load of another kind, to run after the requests."""
        self._later.append(load)

    def add_zeros(self, tensor: Any) -> None:
        self._zeros.append(tensor)

    def add_bytes(self, index: int, start: Dims, size: Dims, view: memoryview) -> None:
        address, nbytes = _core.buffer_address(view), view.nbytes
        self._add((index, start, size, view, address, nbytes, None, 0, False), address, nbytes)

    def add_tensor(
        self, index: int, start: Dims | None, size: Dims | None, tensor: Any, dtype: int
    ) -> None:
        """For one that holds its values."""
        storage, address, capacity = hold(tensor)
        cuda, strides = tensor.is_cuda, None if tensor.is_contiguous() else byte_strides(tensor)
        request = index, start, size, storage, address, capacity, strides, dtype, cuda
        if strides:
            self._add_strided(request, tensor, strides)
        else:
            self._add(request, address, tensor.nbytes)
        self._tensors.append(tensor)
        if cuda:
            self._devices.add(tensor.get_device())

    def _add_array(self, index: int, start: Dims | None, size: Dims | None, array: Any) -> None:
        interface = interface_of(array)
        assert interface is not None
        (address, read_only), strides = interface["data"], interface.get("strides")
        if read_only:
            raise self._error(index, "is read-only")
        capacity = array.nbytes
        if strides and capacity:
            last = sum((n - 1) * stride for n, stride in zip(array.shape, strides, strict=True))
            capacity = max(last + array.itemsize, 0)
        cuda = hasattr(array, "__cuda_array_interface__")
        dtype = dtype_code(array.dtype)
        request = index, start, size, array, address, capacity, strides, dtype, cuda
        if strides:
            self._add_strided(request, array, strides)
        else:
            self._add(request, address, capacity)
        if instance_of(array, "cupy", "ndarray"):
            self._cupy_devices.add(array.device.id)
        else:
            self._streams_known &= not cuda

    def _add_strided(self, request: tuple[Any, ...], array: Any, strides: Dims) -> None:
        address = Request(*request).address
        self._prints[len(self._requests)] = footprint(address, array.itemsize, array.shape, strides)
        span = self._prints[len(self._requests)].end() - address
        self._add(request, address, 0 if 0 in array.shape else span)

    def _add(self, request: tuple[Any, ...], address: int, span: int) -> None:
        self._requests.append(request)
        self._handles.append(self.handle)
        self._starts.append(address)
        self._ends.append(address + span)

    def _error(self, index: int, fault: str) -> ValueError:
        name = list(_core.tensor_names(self.handle))[index]
        return ValueError(f"tensor {name!r}: the destination {fault}")

    def plan(self) -> None:
        """Hands each request to the load of its turn, which checks it. Writes nothing."""
        if self._planned:
            return
        self._planned = True
        starts, ends, loads = self._starts, self._ends, self._loads
        order: dict[int, int | None] = {**self._staged}
        for cluster in clusters(starts, ends):
            dense = {at: Footprint(starts[at], ends[at] - starts[at], ()) for at in cluster}
            order |= turns({at: self._prints.get(at, it) for at, it in dense.items()})
        for at, handle in enumerate(self._handles):
            if (turn := order.get(at, 0)) is None:
                self._staged.pop(at, None)
                continue
            if (key := (turn, handle)) not in loads:
                loads[key] = _core.load_new(handle)
            if at in self._staged:
                self._staged[at] = turn
            else:
                self._hand_over(at, turn, loads[key])

    def _hand_over(self, at: int, turn: int, load: _core.Load) -> None:
        _core.load_add(load, *self._requests[at])

    def check(self, alone: bool) -> None:
        """For a planned batch that must find any damage before it, or another, has written."""

    def start(self, more_follow: bool = False) -> None:
        self.plan()
        if self._tensors:
            wait_for_pinned(self._tensors)
            # Autograd must learn that what it saved for a backward pass has changed.
            sys.modules["torch"].autograd.graph.increment_version(self._tensors)
        self._start(next(iter(self._loads.values())), more_follow)
        self._started = True

    def _start(self, load: _core.Load, more_follow: bool = False) -> None:
        if self._streams_known:
            for device in self._devices:
                _core.load_after_stream(load, device, raw_stream(device))
            for device in self._cupy_devices:
                stream = sys.modules["cupy"].cuda.get_current_stream(device)
                _core.load_after_stream(load, device, stream.ptr)
        _core.load_start(load, more_follow)

    def run(self, progress: Callback | None = None) -> Report:
        """Starts the batch if need be, and waits for it."""
        if not self._started:
            self.start()
        tally = Tally(progress)
        staged = collections.defaultdict(list)
        for at, turn in reversed(self._staged.items()):
            staged[turn, self._handles[at]].append(Request(*self._requests[at]))
        for i, key in enumerate(sorted(self._loads, key=operator.itemgetter(0))):
            if i:
                self._start(self._loads[key])
            tally.add(Report(*_core.load_wait(self._loads[key], tally.callback())))
            for request in staged[key]:
                copy_into(key[1], request)
        for load in reversed(self._later):
            tally.add(load())
        for tensor in self._zeros:
            tensor.zero_()
        return tally.report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Stops now, even if a traceback keeps the batch alive."""
        self._loads.clear()


def copy_into(handle: _core.Handle, request: Request) -> None:
    index, start, size, tensor = request[:4]
    dtype, shape, _, _ = _core.tensor_info(handle, index)
    staging = Allocator("torch").empty("", dtype, shape if size is None else size)
    batch = Batch(handle)
    batch.add(index, start, size, staging)
    batch.run()
    with sys.modules["torch"].no_grad():
        # A copy between devices can lose the sign of a negated view.
        tensor.copy_(staging.to(tensor.device))


def byte_strides(tensor: Any) -> Dims:
    return tuple(stride * tensor.itemsize for stride in tensor.stride())


def shape_of(array: Any) -> Dims:
    """In values, as the library counts."""
    return in_values(array.shape, dtype_code(array.dtype))
