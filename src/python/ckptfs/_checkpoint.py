"""An open checkpoint and its lazy tensors."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import operator
import os
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from . import _core
from ._arguments import Dims, Options, Path, encode_options
from ._arrays import CASTABLE, Allocator, as_torch, describe, dtype_code, in_values, is_array
from ._batch import Batch
from ._keys import Step, steps_of
from ._plain import TooLargeError
from ._ranks import Savers, current_rank, own_entries, savers_of
from ._shards import full_shape, local_pieces
from ._values import read_value

if TYPE_CHECKING:
    import numpy.typing
    import torch

METADATA_ASSET = "__metadata__.safetensors.json"


class Assets(Mapping[str, bytes]):
    def __init__(self, handle: _core.Handle) -> None:
        self._handle, self._names = handle, _core.asset_names(handle)
        self._names.pop(METADATA_ASSET, None)

    def __getitem__(self, name: str) -> bytes:
        if name not in self._names:
            raise KeyError(name)
        return _core.read_asset(self._handle, name.encode(errors="surrogateescape"))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Checkpoint(Mapping[str, "LazyTensor"]):
    """Maps tensors' names to lazy tensors. Threads and forked children may share it."""

    _defers_base = False

    def __init__(self, path: Path | Iterable[Path], **options: Unpack[Options]) -> None:
        given = [path] if isinstance(path, str | bytes | os.PathLike) else path
        paths, rank = tuple(map(os.fsencode, given)), options.get("rank")
        if rank is not None and (type(rank) is not int or rank < 0):
            raise ValueError(f"rank: {rank!r} is not an int of 0 or more")
        self._options = encode_options({**options, "rank": None})
        handle = _core.open(paths, self._options, self._defers_base)
        self.path = _core.clean_path(paths[0])
        self._open: _core.Handle | None = handle
        self.format = _core.format(handle)
        self._list_entries(rank)

    def _list_entries(self, rank: int | None) -> None:
        self._tensors = _core.tensor_names(self._handle)
        self._values = _core.value_names(self._handle)
        self._rank = current_rank() if rank is None else rank
        self._rank_entries = own_entries(self._rank, self._tensors, self._values)

    @property
    def _handle(self) -> _core.Handle:
        handle = self._open
        if handle is None:
            raise ValueError(f"{self.path}: the checkpoint is closed")
        return handle

    def __getitem__(self, name: str) -> LazyTensor:
        index = self._tensors[name]
        shape = _core.tensor_info(self._handle, index)[1]
        return LazyTensor(self, name, (0,) * len(shape), shape, tuple(range(len(shape))))

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<ckptfs.Checkpoint {self.path!r}: {self.format}, {len(self)} tensors>"

    @property
    def value_names(self) -> KeysView[str]:
        """The names of the entries that are not tensors."""
        return self._values.keys()

    def value(self, name: str, *, weights_only: bool = True) -> Any:
        """An entry that is not a tensor; an Opaque if rebuilding it would run the file's code."""
        return self._value(name, None, weights_only)

    def _value(self, name: str, like: object, weights_only: bool) -> Any:
        try:
            return read_value(self._handle, self._values[name], like, weights_only)
        except TooLargeError as error:
            raise OSError(errno.EFBIG, f"{self.path}: value {name!r}: {error}") from None

    @property
    def assets(self) -> Mapping[str, bytes]:
        """The model's other files by their paths in its folder. Each is read when asked for."""
        return Assets(self._handle)

    @property
    def metadata(self) -> dict[str, str]:
        """The `__metadata__` of its safetensors files. It always has a "format"."""
        if METADATA_ASSET not in _core.asset_names(self._handle):
            return {"format": "pt"}
        return dict(json.loads(_core.read_asset(self._handle, METADATA_ASSET.encode())))

    def key_path(self, name: str, *, weights_only: bool = True) -> tuple[Any, ...] | None:
        """The keys and indices that an entry's name was joined from; None if nothing records them.

        A key is an Opaque if rebuilding it would run the file's code.
        """
        steps = self._steps(name, weights_only)
        return steps and tuple(step.key for step in steps)

    def _steps(self, name: str, weights_only: bool = True) -> tuple[Step, ...] | None:
        if name not in self._tensors and name not in self._values:
            raise KeyError(name)
        return steps_of(name, self._nesting(name), weights_only)

    def _nesting(self, name: str) -> bytes | None:
        listed = self._rank_entries.get(name, name)
        if listed is None:
            return None
        return _core.nesting(self._handle, listed.encode(errors="surrogateescape"))

    def _savers(self, name: str) -> Savers | None:
        listed = self._rank_entries.get(name) or name
        return savers_of(_core.nesting(self._handle, listed.encode(errors="surrogateescape")))

    def close(self) -> None:
        """Frees the files, threads and buffers, once the loads that are running have ended."""
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open(path: Path | Iterable[Path], **options: Unpack[Options]) -> Checkpoint:
    """Opens a checkpoint of any format, or a list of files as one. Reads no tensor data."""
    return Checkpoint(path, **options)


class NextCheckpoint(Checkpoint):
    """One that opens a delta's bases only if a load needs them."""

    _defers_base = True


def opened(
    source: Path | Checkpoint, options: Options, defer_base: bool = False
) -> contextlib.AbstractContextManager[Checkpoint]:
    """The checkpoint, to be closed afterwards only if it is opened here."""
    if not isinstance(source, Checkpoint):
        return (NextCheckpoint if defer_base else Checkpoint)(source, **options)
    if options:
        raise TypeError(f"the checkpoint is open already: give {', '.join(options)} to open()")
    return contextlib.nullcontext(source)


def misfit(dtype: int, shape: Dims, target: Any) -> str | None:
    """Why a stored tensor cannot fill the array, if it cannot."""
    wanted = dtype_code(target.dtype)
    converts = dtype == wanted or (dtype in CASTABLE and wanted in CASTABLE)
    if converts and shape == in_values(full_shape(target), wanted):
        return None
    return f"{describe(dtype, shape)} does not fit {target.dtype} {list(full_shape(target))}"


class LazyTensor:
    """A box of a stored tensor. Slicing it reads nothing."""

    __slots__ = ("_axes", "_checkpoint", "_code", "_index", "_size", "_start", "name")

    def __init__(
        self, checkpoint: Checkpoint, name: str, start: Dims, size: Dims, axes: Dims
    ) -> None:
        self.name = name
        self._checkpoint, self._index = checkpoint, checkpoint._tensors[name]
        self._code = _core.tensor_info(checkpoint._handle, self._index)[0]
        self._start, self._size = start, size
        self._axes = axes  # the stored dimensions that no integer index has removed

    @property
    def shape(self) -> Dims:
        return tuple(self._size[axis] for axis in self._axes)

    @property
    def dtype(self) -> str:
        """As safetensors spells it, such as "BF16"."""
        return _core.dtype_name(self._code)

    @property
    def torch_dtype(self) -> torch.dtype:
        return as_torch(self.name, self._code, self.shape)[0]  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self._axes)

    @property
    def nbytes(self) -> int:
        _, shape, nbytes, _ = _core.tensor_info(self._checkpoint._handle, self._index)
        return nbytes and nbytes * math.prod(self._size) // math.prod(shape)

    def __len__(self) -> int:
        if not self._axes:
            raise TypeError("a scalar has no length")
        return self._size[self._axes[0]]

    def __repr__(self) -> str:
        return f"<ckptfs.LazyTensor {self.name!r}: {describe(self._code, self.shape)}>"

    def __getitem__(self, key: Any) -> LazyTensor:
        terms = list(key) if isinstance(key, tuple) else [key]
        at = next((i for i, term in enumerate(terms) if term is ...), len(terms))
        terms[at : at + 1] = [slice(None)] * (self.ndim - len(terms) + (at < len(terms)))
        if len(terms) != self.ndim:
            raise IndexError(f"too many indices for {self!r}")
        start, size, axes = list(self._start), list(self._size), []
        for axis, term in zip(self._axes, terms, strict=True):
            if isinstance(term, slice):
                chosen = range(size[axis])[term]
                axes.append(axis)
            elif not isinstance(term, bool) and -size[axis] <= operator.index(term) < size[axis]:
                first = operator.index(term) % size[axis]
                chosen = range(first, first + 1)
            else:
                raise IndexError(f"index {term!r} is outside {self!r}")
            if chosen.step != 1:
                raise IndexError("a slice of a lazy tensor must have a step of 1")
            start[axis], size[axis] = start[axis] + chosen.start, len(chosen)
        return LazyTensor(self._checkpoint, self.name, tuple(start), tuple(size), tuple(axes))

    def shard(self, part: int, parts: int, dim: int = 0) -> LazyTensor:
        """Part `part` of `parts` along a dimension, as DTensor's Shard cuts it."""
        if not 0 <= part < parts:
            raise ValueError(f"there is no part {part} of {parts}")
        start, size = _core.shard(self.shape[dim], part, parts)
        return self[(slice(None),) * (dim % self.ndim) + (slice(start, start + size),)]

    def numpy(self) -> numpy.typing.NDArray[Any]:
        """Reads the box into a new array. BF16 is widened to float32."""
        return self._read(Allocator("numpy"))  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if copy is False:
            raise ValueError("a lazy tensor becomes an array only by being read")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def torch(self, device: Any = "cpu") -> torch.Tensor:
        """Reads the box into a new tensor."""
        return self._read(Allocator("torch", device))  # type: ignore[no-any-return]

    def tobytes(self) -> bytes:
        """Reads the box as row-major, little-endian bytes."""
        data = bytearray(self.nbytes)
        self._fill(data)
        return bytes(data)

    def _read(self, allocator: Allocator) -> Any:
        array = allocator.empty(self.name, self._code, self.shape)
        self._fill(array)
        return array

    def _fill(self, target: Any) -> None:
        batch = Batch(self._checkpoint._handle)
        self._add_to(batch, target)
        batch.run()

    def _add_to(self, batch: Batch, target: Any) -> None:
        if not is_array(target):
            view = memoryview(target)
            if view.nbytes != self.nbytes:
                raise self._error(f"{self.nbytes} bytes do not fit a buffer of {view.nbytes}")
            batch.add_bytes(self._index, self._start, self._size, view)
            return
        if reason := misfit(self._code, self.shape, target):
            raise self._error(reason)
        unsqueeze = tuple(slice(None) if d in self._axes else None for d in range(len(self._size)))
        for box, piece in local_pieces(target, batch):
            part = self[box] if box else self
            whole = piece if self.ndim == len(self._size) else piece[unsqueeze]
            batch.add(self._index, part._start, part._size, whole)

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"{self._checkpoint.path}: tensor {self.name!r}: {cause}")
