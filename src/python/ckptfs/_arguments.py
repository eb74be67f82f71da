"""The arguments that many calls share: paths, options and progress."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, TypeAlias, TypedDict

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Dims: TypeAlias = tuple[int, ...]
Callback: TypeAlias = Callable[[int, int], object]

URL = re.compile("[a-z][a-z0-9+.-]*://")


class WriteOptions(TypedDict, total=False):
    assets: Path | None
    io: str | None
    block_size: int | str | None
    queue_depth: int | None
    threads: int | None
    cache: int | str | None


class Options(WriteOptions, total=False):
    select: str | Collection[str] | None
    exclude: str | Collection[str] | None
    strip: str | Collection[str] | None
    rename: str | Collection[str] | None
    recipe: str | None
    dtype: Any
    keep: str | Collection[str] | None
    rank: int | None
    cache_dir: Path | None
    cache_dir_size: int | str | None


def encode_options(options: Mapping[str, Any], known: type = Options) -> list[tuple[str, bytes]]:
    """The options as the command line spells them."""
    pairs = []
    for key, given in options.items():
        if key not in known.__annotations__:
            raise TypeError(f"unexpected keyword argument {key!r}")
        if given is None:
            continue
        repeated = isinstance(given, Collection) and not isinstance(given, str | bytes)
        if repeated and key == "select" and not given:
            raise ValueError("select: an empty list matches nothing")
        for value in given if repeated else [given]:
            # NumPy's scalar types, such as numpy.float16, print as classes.
            text = value.__name__ if isinstance(value, type) else value
            pairs.append(
                (key, os.fsencode(text if isinstance(text, bytes | os.PathLike) else str(text)))
            )
    return pairs


class Bar(Protocol):
    """What is needed of a tqdm bar."""

    total: Any

    def update(self, n: int, /) -> object: ...


Progress: TypeAlias = Bar | Callback | None


def as_callback(progress: Progress) -> Callback | None:
    if progress is None or not hasattr(progress, "update"):
        return progress
    update, shown = progress.update, 0

    def advance(done: int, total: int) -> None:
        nonlocal shown
        progress.total = total  # type: ignore[union-attr]
        update(done - shown)
        shown = done

    return advance
