"""Writing packs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from . import _core
from ._arguments import Dims, Path, Progress, WriteOptions, as_callback, encode_options
from ._arrays import (
    dtype_code,
    holds_its_values,
    in_values,
    instance_of,
    interface_of,
    is_array,
    is_dtensor,
    is_stateful,
    is_torch,
    memory_of,
)
from ._batch import wait_for_pinned
from ._keys import spell_class, spell_key
from ._values import Kind, stored_forms


class Pack:
    """The entries of one pack. It keeps the arrays alive until they are written."""

    def __init__(self, compress: bool, options: Mapping[str, Any]) -> None:
        self._compress, self._options = compress, encode_options(options, WriteOptions)
        self._tensors: list[tuple[bytes, str, int, Dims, Dims, Dims, object, int, bool]] = []
        self._values: list[tuple[bytes, str, int, str | None, bytes | None]] = []
        self._copies: dict[object, Any] = {}
        self._torch_sources: list[Any] = []

    def add_tensor(self, name: str, nesting: str, array: Any, shape: Dims, start: Dims) -> None:
        """One chunk of a tensor of the given shape."""
        dtype = dtype_code(array.dtype)
        if not dtype:
            raise TypeError(f"tensor {name!r}: a pack cannot hold {array.dtype}")
        if is_torch(array):
            array = self._dense_tensor(name, array)
            address, cuda = array.data_ptr(), array.is_cuda
            self._torch_sources.append(array)
        elif instance_of(array, "numpy.ma", "MaskedArray"):
            raise TypeError(f"tensor {name!r}: a pack cannot hold a mask")
        else:
            array = array if array.flags.c_contiguous else array.copy(order="C")
            address = (interface_of(array) or {})["data"][0]
            cuda = hasattr(array, "__cuda_array_interface__")
        box = (in_values(tuple(dims), dtype) for dims in (shape, start, array.shape))
        self._tensors.append((encode(name), nesting, dtype, *box, array, address, cuda))  # type: ignore[arg-type]

    def _dense_tensor(self, name: str, tensor: Any) -> Any:
        import torch

        if tensor.is_meta or tensor.layout != torch.strided or is_dtensor(tensor):
            raise TypeError(
                f"tensor {name!r}: meta, sparse and distributed tensors cannot be saved here; "
                "for DTensors, use ckptfs.dcp.Writer"
            )
        if holds_its_values(tensor):
            dense = tensor.is_contiguous()
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            span = tensor.numel() if dense else 1 + sum((n - 1) * step for n, step in steps)
            end = (tensor.storage_offset() + span) * tensor.itemsize
            if span and end > tensor.untyped_storage().nbytes():
                raise ValueError(f"tensor {name!r}: its storage has been freed")
            if dense:
                return tensor
        # Tied tensors share one copy. Copies go to the host, since the device may be full.
        key = memory_of(tensor), tensor.is_conj(), tensor.is_neg()
        if key not in self._copies:
            wait_for_pinned([tensor])
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._copies[key] = copy.copy_(tensor.detach().resolve_conj().resolve_neg())
        return self._copies[key]

    def add_value(
        self, name: str, nesting: str, kind: Kind, text: str | None, blob: bytes | None
    ) -> None:
        self._values.append((encode(name), nesting, kind, text, blob))

    def write(self, path: Path, progress: Progress = None, save_id: int = 0, part: int = 0) -> None:
        if self._torch_sources:
            wait_for_pinned(self._torch_sources)
        _core.write_pack(
            os.fsencode(path),
            save_id,
            part,
            self._compress,
            self._options,
            self._tensors,
            self._values,
            as_callback(progress),
        )


def encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def has_entries(node: object, dicts_count: bool = True) -> bool:
    """Whether a container's items get names of their own, by the rule for torch.save files."""
    if isinstance(node, Mapping):
        if dicts_count:
            return True
        node = [*node.values()]
    if not isinstance(node, list | tuple):
        return False
    dicts_count = dicts_count and isinstance(node, list)
    return any(is_array(it) or is_stateful(it) or has_entries(it, dicts_count) for it in node)


def flatten(prefix: str, above: str, node: Any) -> Iterator[tuple[str, str, Any]]:
    """Each entry's name, nesting and content."""
    nested = bool(above)
    above += spell_class(node) if nested else ""
    pairs = node.items() if isinstance(node, Mapping) else enumerate(node)
    for place, (key, item) in enumerate(pairs):
        if type(key) is str:
            text, step = key, "s"
        elif is_torch(key):  # as in optimizer.state
            text, step = str(place), "k"
        else:
            text, step = str(key), spell_key(node, key)
        nesting = above + step + "+" * text.count(".") if nested else step
        state = item.state_dict() if is_stateful(item) else item
        if has_entries(state) and len(state):
            yield from flatten(f"{prefix}{text}.", nesting, state)
        else:
            yield prefix + text, nesting, state


def save(
    state: Any,
    path: Path,
    *,
    compress: bool = False,
    progress: Progress = None,
    **options: Unpack[WriteOptions],
) -> None:
    """Writes a module, an optimizer or a nested state dict as a pack, with tied tensors once.

    Whatever had that path is replaced only when the pack is complete and synced.
    """
    state = state.state_dict() if is_stateful(state) else state
    if not isinstance(state, Mapping | list):
        raise TypeError(f"cannot save a {type(state).__name__}: give a module or a dict")
    pack, names = Pack(compress, options), set()
    for name, nesting, item in flatten("", "", state):
        # The writer would take the second for a replica of the first.
        if name in names:
            raise ValueError(f"two entries are both named {name!r} once flattened")
        names.add(name)
        if is_array(item):
            pack.add_tensor(name, nesting, item, item.shape, (0,) * item.ndim)
        else:
            pack.add_value(name, nesting, Kind.UNSTATED, *stored_forms(name, item))
    pack.write(path, progress)
