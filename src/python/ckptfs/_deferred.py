"""A tensor that knows where its values are stored, and reads them only when it must."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _core
from ._queue import CASTS, MAX_DIMS, Joined, Node, Queue, Totals, View, over, whole_view

aten = torch.ops.aten
internals: Any = torch._C
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
storage_of = internals._storage_address
forbid_access = internals._set_storage_data_ptr_access_error_msg
CPU = torch.device("cpu")
unobserved = torch._C.DisableTorchFunction
NO_MEMORY = "a deferred tensor of ckptfs has no memory of its own: Recorder.load() gives it some"

# The schemas of these hide that they make views.
UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}
# These make views that are more than a shape, strides, an offset and a dtype, or need checking.
FLAGGED_VIEWS = {aten._conj, aten._neg_view, aten.as_strided}
SHAPE_ONLY = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_empty,
              aten.new_zeros, aten.new_ones, aten.new_full}  # fmt: skip


class Local(threading.local):
    watched = False  # whether a mode sees this thread's calls, though it does not record
    recording = False


local = Local()


class Session:
    """What a recorder shares with its tensors."""

    def __init__(self) -> None:
        self.queue = Queue(Totals())
        self.thread: int | None = None  # the one that records
        self.permitted: Any = None  # the operator that may now return before its values are there

    def notice_thread(self) -> None:
        """A thread whose calls are not seen may read any target next."""
        if self.thread not in (None, threading.get_ident()) and not local.watched:
            self.queue.expose_all()

    def load(self, op: Any, target: torch.Tensor, source: Deferred) -> bool:
        """Whether the target is, or will be, filled without PyTorch."""
        if source._cell.storage is not None:
            return False
        if not self.queue.put(target, source._cell.node, source._view):
            self.queue.clear_for(target, whole_storage=False)
            return False
        if op is not self.permitted or self.thread != threading.get_ident():
            self.queue.wait()
        return True


class Cell:
    """What a tensor's views share. Once `storage` is set, it has the values, which may change."""

    __slots__ = ("node", "session", "storage")

    def __init__(self, session: Session, node: Node) -> None:
        self.session, self.node = session, node
        self.storage: torch.UntypedStorage | None = None


def view_of(tensor: torch.Tensor) -> View:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype


def make(cell: Cell, view: View) -> Deferred:
    tensor: Deferred = make_wrapper(
        Deferred, view[0], view[1], view[2], None, view[3], torch.strided, CPU
    )
    forbid_access(storage_of(tensor), NO_MEMORY)
    tensor._cell = cell
    tensor._view = view
    return tensor


def on_values(name: str, shared: bool = True) -> Callable[..., Any]:
    """A method that PyTorch does not dispatch, and that would reach for the wrapper's memory."""

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        with unobserved():
            self._cell.session.notice_thread()
            return getattr(self._read(shared), name)(*args, **kwargs)

    return method


@functools.cache
def endless(dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(1 << 56, dtype=dtype, device="meta")


def direct_view(name: str) -> Callable[..., Any]:
    """A method that makes views. Going through the dispatcher would take ten times as long."""
    native, is_basic = getattr(torch.Tensor, name), _core.Mode.is_basic

    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        if not all(map(is_basic, (*args, *kwargs.values()))):
            return native(self, *args, **kwargs)
        shape, strides, offset, dtype = self._view
        with unobserved():
            views = native(endless(dtype).as_strided(shape, strides, offset), *args, **kwargs)
            if type(views) is tuple:
                return tuple([make(self._cell, view_of(view)) for view in views])
            return make(self._cell, view_of(views))

    return method


class Deferred(torch.Tensor):
    """Acts as the CPU tensor that reading would give. A Recorder makes them."""

    __slots__ = ("_cell", "_view")
    _cell: Cell
    _view: View

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    numpy, data_ptr = on_values("numpy"), on_values("data_ptr")
    storage, untyped_storage = on_values("storage"), on_values("untyped_storage")
    __dlpack__, __reduce_ex__ = on_values("__dlpack__"), on_values("__reduce_ex__")
    tolist, __deepcopy__ = on_values("tolist", shared=False), on_values("__deepcopy__")

    __getitem__, select, chunk, split = map(
        direct_view, ("__getitem__", "select", "chunk", "split")
    )
    t, transpose, permute, squeeze = map(direct_view, ("t", "transpose", "permute", "squeeze"))
    _unbind, _unsqueeze = map(direct_view, ("unbind", "unsqueeze"))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<ckptfs.deferred.Deferred: {self._view[3]} {list(self._view[0])}>"

    @property
    def data(self) -> torch.Tensor:
        return make(self._cell, self._view)

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        with torch.no_grad():
            self.set_(other)  # type: ignore[call-overload]

    # Loaders use the following for each of their tensors, so these do without PyTorch.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self._view[0])

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._view[3]

    def numel(self) -> int:
        return math.prod(self._view[0])

    def dim(self) -> int:
        return len(self._view[0])

    ndim = property(dim)

    def unsqueeze(self, dim: Any) -> Any:
        shape, strides, offset, dtype = self._view
        if type(dim) is not int or dim or not shape:
            return self._unsqueeze(dim)
        return make(self._cell, ((1, *shape), (shape[0] * strides[0], *strides), offset, dtype))

    def unbind(self, dim: Any = 0) -> Any:
        shape, strides, offset, dtype = self._view
        if type(dim) is not int or dim or not shape:
            return self._unbind(dim)
        views, size, steps = [], shape[1:], strides[1:]
        for i in range(shape[0]):
            views.append(make(self._cell, (size, steps, offset + i * strides[0], dtype)))
        return tuple(views)

    def narrow(self, dim: Any, start: Any, length: Any) -> torch.Tensor:
        shape, strides, offset, dtype = self._view
        simple = type(dim) is type(start) is type(length) is int and -len(shape) <= dim < len(shape)
        if not simple or not 0 <= start <= start + length <= shape[dim]:
            return super().narrow(dim, start, length)
        sizes = list(shape)
        sizes[dim] = length
        return make(self._cell, (tuple(sizes), strides, offset + start * strides[dim], dtype))

    def _meta(self) -> torch.Tensor:
        return endless(self._view[3]).as_strided(*self._view[:3])

    def _read(self, shared: bool) -> torch.Tensor:
        """A plain tensor. If `shared`, every view sees what is written to it."""
        cell, queue = self._cell, self._cell.session.queue
        if cell.storage is None:
            values = None if shared else queue.read(cell.node, self._view)
            if values is not None:
                return values
            storage = queue.read_whole(cell.node)
            if cell.storage is None:  # another thread may have been quicker
                cell.storage = storage
        return over(cell.storage, self._view)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(op):  # such operators arrive whole in inference mode
            return op.decompose(*args, **kwargs)
        with unobserved():
            lazy = LAZY.get(op) or (make_view if is_view(op) else None)
            result = lazy(op, *args, **kwargs) if lazy else None
            return run_on_values(op, args, kwargs) if result is None else result


@functools.cache
def is_composite(op: Any) -> bool:
    return bool(op._can_decompose())


def is_view(op: Any) -> bool:
    packet = op.overloadpacket
    return packet in UNDECLARED_VIEWS or (op.is_view and packet not in FLAGGED_VIEWS)


def is_unread(tensor: Any) -> bool:
    return type(tensor) is Deferred and tensor._cell.storage is None


def make_view(op: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is not Deferred:
        return None
    views = op(tensor._meta(), *args, **kwargs)
    with torch.inference_mode(tensor.is_inference()):
        if isinstance(views, torch.Tensor):
            return make(tensor._cell, view_of(views))
        return [make(tensor._cell, view_of(view)) for view in views]


def make_copy(op: Any, tensor: Deferred, *, device: Any = None, **kwargs: Any) -> Any:
    """clone() and to(): a new deferred tensor or, on a GPU, a plain one."""
    if not is_unread(tensor) or kwargs.get("pin_memory") or not 0 < tensor.ndim <= MAX_DIMS:
        return None
    like, cell = op(tensor._meta(), **kwargs), tensor._cell
    if device is not None and device.type != "cpu":
        target = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        return copy_into(op, target, tensor)
    shape, strides, offset, dtype = tensor._view
    if like.dtype is not dtype and not {like.dtype, dtype} <= CASTS:
        return None
    order = sorted(range(like.ndim), key=like.stride, reverse=True)
    part = tuple(shape[d] for d in order), tuple(strides[d] for d in order), offset, dtype
    node = Joined(part[0], like.dtype, 0, [(cell.node, part)])
    return make(Cell(cell.session, node), view_of(like))


def make_joined(op: Any, tensors: Sequence[Deferred], dim: int = 0) -> Any:
    """cat() and stack() of tensors that fit together. PyTorch deals with all others."""
    if not all(map(is_unread, tensors)):
        return None
    stacks, (first, _, _, dtype) = op is aten.stack.default, tensors[0]._view
    ndim = len(first) + stacks
    if not -ndim <= dim < ndim <= MAX_DIMS:
        return None
    dim %= ndim
    parts: list[tuple[Node, View]] = []
    for tensor in tensors:
        shape, strides, offset, own = tensor._view
        if stacks:
            shape, strides = (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 1, *strides[dim:])
        parts.append((tensor._cell.node, (shape, strides, offset, own)))
    if len({(len(v[0]), v[0][:dim], v[0][dim + 1 :], v[3]) for _, v in parts}) > 1:
        return None
    if ndim in (4, 5) and not any(tensor.is_contiguous() for tensor in tensors):
        return None  # the result may be channels-last
    shape = parts[0][1][0]
    shape = (*shape[:dim], sum(view[0][dim] for _, view in parts), *shape[dim + 1 :])
    cell = Cell(tensors[0]._cell.session, Joined(shape, dtype, dim, parts))
    return make(cell, whole_view(shape, dtype))


def copy_into(op: Any, target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
    if type(target) is Deferred or type(source) is not Deferred:
        return None
    if target.is_meta:
        return target.copy_(source._meta())
    source._cell.session.notice_thread()
    return target if source._cell.session.load(op, target, source) else None


def without_values(op: Any, tensor: Deferred, *args: Any, **kwargs: Any) -> Any:
    return op(tensor._meta(), *args, **kwargs | {"device": kwargs.get("device") or CPU})


LAZY: dict[Any, Callable[..., Any]] = {
    aten.clone.default: make_copy,
    aten._to_copy.default: make_copy,
    aten.cat.default: make_joined,
    aten.stack.default: make_joined,
    aten.copy_.default: copy_into,
    **{packet.default: without_values for packet in SHAPE_ONLY},
}


def run_on_values(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs the operator as PyTorch would have on the tensors that were read."""
    named = dict(zip((it.name for it in op._schema.arguments), args, strict=False)) | kwargs
    aliased = [named.get(it.name) for it in op._schema.arguments if it.alias_info]
    if op.overloadpacket is aten.set_:
        aliased = list(args)
    shared = [(it, it._read(True)) for it in tree_leaves(aliased) if type(it) is Deferred]

    def values_of(tensor: Deferred) -> torch.Tensor:
        tensor._cell.session.notice_thread()
        known = [values for it, values in shared if it is tensor]
        return known[0] if known else tensor._read(False)

    args, kwargs = tree_map_only(Deferred, values_of, (args, kwargs))
    result = op(*args, **kwargs)
    for tensor, values in shared:
        if values.untyped_storage() is not tensor._cell.storage:
            node = Joined((values.untyped_storage().nbytes(),), torch.uint8, 0, [])
            tensor._cell = Cell(tensor._cell.session, node)
            tensor._cell.storage = values.untyped_storage()
        if view_of(values) != tensor._view:
            tensor._view = view_of(values)
            with torch._C._DisableTorchDispatch():
                tensor.as_strided_(*tensor._view[:3])
    return result
