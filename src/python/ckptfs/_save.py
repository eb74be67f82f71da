"""save(), from a state to a pack or a safetensors file."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any, Unpack

from . import _core
from ._arguments import Path, Progress, WriteOptions
from ._arrays import (
    is_torch,
)
from ._flatten import Entry, Flattener, is_tensor, named_entries
from ._pack import Pack, StoredBox, make_folder
from ._shards import is_sharded
from ._spool import Spool, cast, scratch_folder, settle


def check_entry(entry: Entry, safetensors: bool) -> Entry:
    name, nesting, item = entry
    if is_sharded(item):
        raise TypeError(
            f"tensor {name!r} is one rank's shard: save it with ckptfs.Saver or ckptfs.dcp.Writer"
        )
    if safetensors and (nesting.partition("=")[0] != "s" or not is_tensor(item)):
        raise ValueError(
            f"{name!r}: safetensors holds only a flat dict from strings to tensors; "
            "give the file another name to write a pack"
        )
    return entry


def collect(
    state: Any, pack: Pack, path: str, dtype: Any, safetensors: bool, stack: contextlib.ExitStack
) -> None:
    """`stack` removes what had to be spooled."""
    flattener, is_passing = Flattener(), isinstance(state, Iterator)
    entries = settle(
        (check_entry(it, safetensors) for it in named_entries(state, flattener)),
        # NumPy has no BF16, so the library casts its arrays as it reads them back.
        lambda array: is_passing or (dtype is not None and not is_torch(array)),
        lambda: Spool(scratch_folder(path, stack)),
    )
    for name, nesting, item in entries if dtype is None else cast(entries, dtype):
        if isinstance(item, StoredBox):
            pack.add_stored(name, nesting, item)
        elif isinstance(item, tuple):
            pack.add_value(name, nesting, *item)
        else:
            pack.add_tensor(name, nesting, item)
    pack.check_empty(flattener.objects)
    pack.versions = "".join(flattener.versions)


def save(
    state: Any,
    path: Path,
    *,
    base: Path | None = None,
    compress: bool = False,
    dtype: Any = None,
    progress: Progress = None,
    **options: Unpack[WriteOptions],
) -> None:
    """Writes a module, an optimizer or a nested state dict as a pack, with tied tensors once.

    Tensors may be lazy ones, and `state` may be an iterator of (name, tensor), so that neither
    need fit in memory. `dtype` casts floating-point tensors, as it does in a load. With a `base`,
    the pack is a delta: it stores only what differs from that checkpoint.

    A name that ends in .safetensors gets that format instead. Missing folders are made. Whatever
    had that path is replaced only when the file is complete and synced.
    """
    given = os.fsencode(path)
    path = _core.clean_path(given)
    if given.endswith(b"/"):  # the writer would tell only once an iterator is used up
        cause = "names a folder, and the output is a file"
        raise IsADirectoryError(errno.EISDIR, f"{path.rstrip('/')}/: {cause}")
    safetensors = path.lower().endswith(".safetensors")
    if safetensors and (compress or options.get("assets")):
        raise ValueError(f"{path}: a safetensors file can be neither compressed nor given assets")
    if safetensors and base is not None:
        raise ValueError(f"{path}: a safetensors file cannot have a base")
    pack = Pack(compress, options)
    pack.base = base
    if dtype is not None:
        cast([], dtype)  # refuses a wrong one before an iterator is used up
    with contextlib.ExitStack() as stack:
        collect(state, pack, path, dtype, safetensors, stack)
        if folder := os.path.dirname(path):
            make_folder(folder)
        pack.write(path, progress, safetensors=safetensors)
