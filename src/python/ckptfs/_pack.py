"""One writer of the C library, with Python's arrays as its sources."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from . import _core
from ._arguments import URL, Dims, Path, Progress, WriteOptions, as_callback, encode_options
from ._arrays import (
    dtype_code,
    hold,
    holds_its_values,
    in_values,
    instance_of,
    interface_of,
    is_dtensor,
    is_torch,
    loaded_plain_types,
    memory_of,
)
from ._batch import raw_stream, wait_for_pinned
from ._checkpoint import LazyTensor
from ._values import Kind
from ._writing import Writing
from ._zero import refuse_partitioned

COMPRESS, SERIES = 1, 2  # the writer's flags


class StoredBox(NamedTuple):
    """A lazy tensor, which stays readable if its checkpoint is closed."""

    dtype: int
    shape: Dims
    place: tuple[_core.Handle, int, Dims, Dims]

    @classmethod
    def of(cls, lazy: LazyTensor) -> StoredBox:
        place = lazy._checkpoint._handle, lazy._index, lazy._start, lazy._size
        return cls(lazy._code, lazy.shape, place)


class Pack:
    """The entries of one file. It keeps their memory until they are written."""

    def __init__(self, compress: bool, options: Mapping[str, Any]) -> None:
        self._compress, self._options = compress, encode_options(options, WriteOptions)
        self._tensors: list[tuple[bytes, str, int, Dims, Dims, Dims, object, int, bool, bool]] = []
        self._values: list[tuple[bytes, str, int, str | None, bytes | None]] = []
        self.versions = ""  # as spell_versions() gives them
        self.base: Path | None = None
        self.in_series = False
        self._copies: dict[object, Any] = {}
        self._torch_sources: list[Any] = []
        self._empty: dict[str, Any] = {}
        self._devices: set[int] = set()
        self._streams_known = True
        self._plain_types = loaded_plain_types()

    def add_tensor(
        self,
        name: str,
        nesting: str,
        array: Any,
        shape: Dims | None = None,
        start: Dims | None = None,
        borrowed: bool = False,
        steady: bool = False,
    ) -> None:
        """A tensor, or one chunk of a tensor of that shape. A `borrowed` one is copied at once.

        A `steady` one stays as it is until Writing.wait_copied() has waited for those too.
        """
        is_plain = type(array) in self._plain_types
        if is_plain and not borrowed and (dense := _core.dense_source(array)):
            dtype, size, owner, address, device = dense
            cuda = self._note_device(array, device)
        else:
            dtype, size, owner, address, cuda = self._source_of(name, array, borrowed)
        shape = size if shape is None else in_values(tuple(shape), dtype)
        start = (0,) * len(size) if start is None else in_values(tuple(start), dtype)
        self._tensors.append(
            (encode(name), nesting, dtype, shape, start, size, owner, address, cuda, steady)
        )

    def _source_of(self, name: str, array: Any, borrowed: bool) -> tuple[int, Dims, Any, int, bool]:
        """The dtype, size, owner and address of its dense memory, and whether a GPU has that."""
        dtype, size = dtype_code(array.dtype), tuple(array.shape)
        if not dtype:
            raise TypeError(f"tensor {name!r}: a pack cannot hold {array.dtype}")
        if is_torch(array):
            nbytes = math.prod(size) * array.itemsize
            array = self._dense_tensor(name, array, borrowed)
            owner, address, room = hold(array)
            if room < nbytes:
                raise freed(name)
            cuda = self._note_device(array, array.get_device())
        elif instance_of(array, "numpy.ma", "MaskedArray"):
            raise TypeError(f"tensor {name!r}: a pack cannot hold a mask")
        else:
            owner = array if array.flags.c_contiguous and not borrowed else array.copy(order="C")
            address = (interface_of(owner) or {})["data"][0]
            cuda = hasattr(owner, "__cuda_array_interface__")
            self._streams_known &= not cuda
        return dtype, in_values(size, dtype), owner, address, cuda

    def _note_device(self, tensor: Any, device: int) -> bool:
        """Notes whose queued work the write must follow. Returns whether that is a GPU."""
        if device < 0:
            self._torch_sources.append(tensor)
        else:
            self._devices.add(device)
        return device >= 0

    def add_stored(self, name: str, nesting: str, box: StoredBox) -> None:
        whole = box.shape, (0,) * len(box.shape), box.shape
        self._tensors.append((encode(name), nesting, box.dtype, *whole, box.place, 0, False, False))

    def declare(self, name: str, nesting: str, dtype: Any, shape: Dims) -> None:
        """Gives a tensor its place in the list. A scalar has no empty chunk to do that with."""
        if shape and (code := dtype_code(dtype)):
            empty = in_values(tuple(shape), code), (0,) * len(shape), (0,) * len(shape)
            self._tensors.append((encode(name), nesting, code, *empty, None, 0, False, False))

    def _dense_tensor(self, name: str, tensor: Any, borrowed: bool) -> Any:
        import torch

        if tensor.is_meta or tensor.layout != torch.strided or is_dtensor(tensor):
            raise TypeError(
                f"tensor {name!r}: meta, sparse and distributed tensors cannot be saved"
            )
        if holds_its_values(tensor):
            if not tensor.numel():
                self._empty[name] = tensor
            if tensor.is_contiguous() and not borrowed:
                return tensor
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            span = tensor.numel() and 1 + sum((n - 1) * step for n, step in steps)
            if span * tensor.itemsize > hold(tensor)[2]:
                raise freed(name)
        # Tied tensors share one copy. Copies go to the host, since the device may be full.
        key = object() if borrowed else (memory_of(tensor), tensor.is_conj(), tensor.is_neg())
        if key not in self._copies:
            wait_for_pinned([tensor])
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._copies[key] = copy.copy_(tensor.detach().resolve_conj().resolve_neg())
        return self._copies[key]

    def add_value(
        self, name: str, nesting: str, kind: Kind, text: str | None, blob: bytes | None
    ) -> None:
        self._values.append((encode(name), nesting, kind, text, blob))

    def check_empty(self, objects: Iterable[Any] = ()) -> None:
        """`objects` are those whose state dicts were added, if they are known."""
        if self._empty:
            refuse_partitioned(self._empty, objects)

    def write(
        self,
        path: Path,
        progress: Progress = None,
        save_id: int = 0,
        part: int = 0,
        safetensors: bool = False,
        staging: _core.Staging | None = None,
    ) -> Any:
        if self._torch_sources:
            wait_for_pinned(self._torch_sources)
        devices = self._devices if self._streams_known else ()
        return _core.write_pack(
            os.fsencode(path),
            save_id,
            part,
            (COMPRESS if self._compress else 0) | (SERIES if self.in_series else 0),
            None if self.base is None else os.fsencode(self.base),
            safetensors,
            self._options,
            self._tensors,
            self._values,
            encode(self.versions),
            [(device, raw_stream(device)) for device in devices],
            as_callback(progress),
            staging,
        )

    def start(self, folder: Path, staging: _core.Staging, save_id: int, part: int) -> Writing:
        """Begins to write a part. Of its tensors, the result keeps all that is needed."""
        writing = Writing(self.write(folder, None, save_id, part, staging=staging), self._tensors)
        self._copies, self._torch_sources = {}, []
        return writing


def freed(name: str) -> ValueError:
    return ValueError(f"tensor {name!r}: its storage has been freed")


def encode(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def make_folder(path: Path) -> None:
    """A bucket's folders need no making."""
    if not URL.match(_core.clean_path(os.fsencode(path))):
        os.makedirs(path, exist_ok=True)
