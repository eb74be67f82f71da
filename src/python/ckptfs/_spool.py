"""Entries on their way into a pack: lazy tensors, those that an iterator yields, and casts."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from . import _core
from ._arguments import URL, encode_options
from ._arrays import dtype_code, in_values, is_array, is_torch, memory_of, torch_dtype
from ._checkpoint import Checkpoint, LazyTensor
from ._flatten import Entry
from ._pack import Pack, StoredBox
from ._values import stored_forms

WINDOW = 128 << 20  # an iterator's tensors wait in memory until they come to this


def scratch_folder(beside: str, stack: contextlib.ExitStack) -> bytes:
    """On the output's own disk, where a later save sweeps it away if this process is killed."""
    is_file = not URL.match(beside) and (os.path.isfile(beside) or not os.path.exists(beside))
    if is_file:
        folder = os.path.dirname(os.path.abspath(beside))
        os.makedirs(folder, exist_ok=True)
        if opened := _core.folder_open(os.fsencode(f"{folder}/{os.urandom(8).hex()}")):
            stack.callback(_core.folder_close, opened[0])
            return opened[1]
    return os.fsencode(stack.enter_context(tempfile.TemporaryDirectory()))


class Spool:
    """A pack begins with its size, so tensors that cannot be held wait in a folder of packs."""

    def __init__(self, folder: bytes) -> None:
        self._folder, self._parts = folder, 0
        self._begin_part()

    def _begin_part(self) -> None:
        self._pack, self._held = Pack(False, {"io": "buffered"}), 0

    def add(self, name: str, array: Any) -> None:
        """The array may change once this returns."""
        self._held += array.nbytes
        # The space keeps a name from being taken for one rank's.
        self._pack.add_tensor(name + " ", "", array, borrowed=self._held < WINDOW)
        if self._held >= WINDOW:
            self._flush()

    def _flush(self) -> None:
        self._pack.check_empty()
        self._pack.write(self._folder, None, 1, self._parts)
        self._parts += 1
        self._begin_part()

    def finish(self) -> Callable[[str], StoredBox]:
        self._flush()
        _core.commit(self._folder, 1, self._parts)
        checkpoint = Checkpoint(self._folder)
        return lambda name: StoredBox.of(checkpoint[name + " "])


def settle(
    entries: Iterable[Entry], must_spool: Callable[[Any], bool], new_spool: Callable[[], Spool]
) -> list[Entry]:
    """Makes each entry an array that will stay as it is, a StoredBox, or a value's stored forms."""
    settled: list[Entry] = []
    spool = None
    for name, nesting, item in entries:
        if isinstance(item, LazyTensor):
            item = StoredBox.of(item)
        elif not is_array(item):
            item = stored_forms(name, item)
        elif must_spool(item):
            spool = spool or new_spool()
            spool.add(name, item)
            item = None
        settled.append((name, nesting, item))
    if not spool:
        return settled
    find = spool.finish()
    return [(name, nesting, find(name) if it is None else it) for name, nesting, it in settled]


def cast(entries: list[Entry], dtype: Any) -> list[Entry]:
    """By the rule that loads follow, which leaves scalars and quantization scales alone."""
    tensors = {
        i: (item.dtype, item.shape)
        if isinstance(item, StoredBox)
        else (code := dtype_code(item.dtype), in_values(tuple(item.shape), code))
        for i, (_, _, item) in enumerate(entries)
        if isinstance(item, StoredBox) or (is_torch(item) and dtype_code(item.dtype))
    }
    listed = [(entries[i][0].encode(errors="surrogateescape"), *it) for i, it in tensors.items()]
    codes = _core.cast_dtypes(listed, encode_options({"dtype": dtype}))
    result, copies = [*entries], dict[object, Any]()
    for (i, (stored, _)), code in zip(tensors.items(), codes, strict=True):
        name, nesting, item = entries[i]
        if isinstance(item, StoredBox):
            item = item._replace(dtype=code)
        elif code != stored and not item.is_meta and not item.is_sparse and item.numel():
            if (key := memory_of(item)) not in copies:
                copies[key] = item.detach().to(torch_dtype(code)).cpu()
            item = copies[key]
        elif code != stored:
            item = item.to(torch_dtype(code))
        result[i] = name, nesting, item
    return result
