"""One load of the C library, with Python's arrays as its destinations."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple, Self

from . import _core
from ._arguments import Callback, Dims
from ._arrays import (
    Allocator,
    dtype_code,
    holds_its_values,
    in_values,
    interface_of,
    is_torch,
)


class Report(NamedTuple):
    """How a load went."""

    bytes: int
    disk_bytes: int
    page_cache_bytes: int
    cache_bytes: int
    seconds: float
    way: str
    fallback: str


def current_stream(device: int) -> Any:
    return sys.modules["torch"].cuda.current_stream(device)


def wait_for_pinned(tensors: list[Any]) -> None:
    """Copies that are queued on the current stream may still be using pinned tensors."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized() and any(tensor.is_pinned() for tensor in tensors if tensor.is_cpu):
        cuda.current_stream().synchronize()


class Batch:
    """Requests that run as one plan. Dropping the batch cancels it and waits.

    A box is a start and a size, both None for a whole tensor. The caller has checked that each
    destination fits its box. Of two requests for one destination, the first stands,
    even if it was made to a sibling.
    """

    def __init__(self, handle: _core.Handle, sibling: Batch | None = None) -> None:
        self._handle = handle
        self._load = _core.load_new(handle)
        self._first_at: dict[int, Any] = {}  # by address
        self._placements: set[object] = set()  # of the destinations that share an address
        if sibling:
            self._first_at, self._placements = sibling._first_at, sibling._placements
        self._tensors: list[Any] = []
        self._staged: list[tuple[int, Dims | None, Dims | None, Any]] = []
        self._zeros: list[Any] = []
        self._devices: set[int] = set()
        self._streams_known = True
        self._started = False

    def add(self, index: int, start: Dims | None, size: Dims | None, target: Any) -> None:
        if not is_torch(target):
            self._add_array(index, start, size, target)
        elif holds_its_values(target):
            self._add_tensor(index, start, size, target)
        else:
            self.add_staged(index, start, size, target)

    def add_new(self, index: int, array: Any, allocator: Allocator) -> None:
        """The same for a whole tensor into an array fresh from `allocator`, with less to check."""
        if allocator.framework == "numpy":
            self._add_array(index, None, None, array)
            return
        address, cuda = array.data_ptr(), allocator.cuda
        _core.load_add(self._load, index, None, None, array, address, array.nbytes, None, 0, cuda)
        if cuda:
            self._devices.add(allocator.device.index)

    def add_staged(self, index: int, start: Dims | None, size: Dims | None, tensor: Any) -> None:
        """Fills the tensor through PyTorch's copy_(), after the plan has run."""
        if tensor.is_meta:
            raise self._error(index, "is on the meta device: call to_empty() first")
        self._staged.append((index, start, size, tensor))

    def add_zeros(self, tensor: Any) -> None:
        self._zeros.append(tensor)

    def add_bytes(self, index: int, start: Dims, size: Dims, view: memoryview) -> None:
        address = _core.buffer_address(view)
        _core.load_add(self._load, index, start, size, view, address, view.nbytes, None, 0, False)

    def _add_tensor(self, index: int, start: Dims | None, size: Dims | None, tensor: Any) -> None:
        address = tensor.data_ptr()
        if address not in self._first_at:
            self._first_at[address] = tensor
        elif self._repeats(address, tensor):
            return
        width, cuda = tensor.itemsize, tensor.is_cuda
        strides = None if tensor.is_contiguous() else tuple(s * width for s in tensor.stride())
        # FSDP frees a storage by shrinking it, and the tensor keeps its shape.
        capacity = max(tensor.untyped_storage().nbytes() - tensor.storage_offset() * width, 0)
        dtype = dtype_code(tensor.dtype)
        _core.load_add(
            self._load, index, start, size, tensor, address, capacity, strides, dtype, cuda
        )
        self._tensors.append(tensor)
        if cuda:
            self._devices.add(tensor.get_device())

    def _add_array(self, index: int, start: Dims | None, size: Dims | None, array: Any) -> None:
        interface = interface_of(array)
        assert interface is not None
        (address, read_only), strides = interface["data"], interface.get("strides")
        if read_only:
            raise self._error(index, "is read-only")
        if address in self._first_at and self._repeats(address, array):
            return
        self._first_at.setdefault(address, array)
        capacity = array.nbytes
        if strides and capacity:
            last = sum((n - 1) * stride for n, stride in zip(array.shape, strides, strict=True))
            capacity = max(last + array.itemsize, 0)
        cuda = hasattr(array, "__cuda_array_interface__")
        dtype = dtype_code(array.dtype)
        _core.load_add(
            self._load, index, start, size, array, address, capacity, strides, dtype, cuda
        )
        self._streams_known &= not cuda

    def _error(self, index: int, fault: str) -> ValueError:
        name = list(_core.tensor_names(self._handle))[index]
        return ValueError(f"tensor {name!r}: the destination {fault}")

    def _repeats(self, address: int, array: Any) -> bool:
        self._placements.add((address, placement(self._first_at[address])))
        repeated = (address, placement(array)) in self._placements
        self._placements.add((address, placement(array)))
        return repeated

    def start(self, more_follow: bool = False) -> None:
        if self._tensors:
            wait_for_pinned(self._tensors)
            # Autograd must learn that what it saved for a backward pass has changed.
            sys.modules["torch"].autograd.graph.increment_version(self._tensors)
        if self._streams_known:
            for device in self._devices:
                _core.load_after_stream(self._load, device, current_stream(device).cuda_stream)
        _core.load_start(self._load, more_follow)
        self._started = True

    def run(self, progress: Callback | None = None) -> Report:
        """Starts the batch if need be, and waits for it."""
        if not self._started:
            self.start()
        report = Report(*_core.load_wait(self._load, progress))
        for request in reversed(self._staged):
            self._copy_into(*request)
        for tensor in self._zeros:
            tensor.zero_()
        return report

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Stops now, even if a traceback keeps the batch alive."""
        del self._load

    def _copy_into(self, index: int, start: Dims | None, size: Dims | None, tensor: Any) -> None:
        dtype, shape, _, _ = _core.tensor_info(self._handle, index)
        staging = Allocator("torch").empty("", dtype, shape if size is None else size)
        batch = Batch(self._handle)
        batch.add(index, start, size, staging)
        batch.run()
        with sys.modules["torch"].no_grad():
            # A copy between devices can lose the sign of a negated view.
            tensor.copy_(staging.to(tensor.device))


def placement(array: Any) -> object:
    strides = array.stride() if is_torch(array) else array.strides
    return tuple(array.shape), strides, array.dtype


def shape_of(array: Any) -> Dims:
    """In values, as the library counts."""
    return in_values(array.shape, dtype_code(array.dtype))
