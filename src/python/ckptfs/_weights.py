"""The checkpoints that one call of from_pretrained() reads."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterable
from typing import Any

from . import _core
from ._arguments import Options, Path, WriteOptions
from ._checkpoint import Checkpoint, LazyTensor
from ._modules import COMPILED
from ._source import is_native, resolve

NAMES_IN_MESSAGE = 4
STAND_IN = "(read by ckptfs).safetensors"  # does not exist, so nothing else can read it


class Weights:
    """Finds checkpoints by the names of the files that the library asks for."""

    def __init__(
        self, source: Path | Checkpoint, strict: bool, kwargs: dict[str, Any], options: Options
    ) -> None:
        given = source.path if isinstance(source, Checkpoint) else source
        self.origin = _core.clean_path(os.fsencode(given))
        self.strict, self.options = strict, options
        self.stack = contextlib.ExitStack()
        self.found: dict[tuple[str, ...], dict[str, LazyTensor] | None] = {}
        self.name, self.checkpoint, self.doubt = resolve(
            source, subfolder=kwargs.get("subfolder"), revision=kwargs.get("revision"), **options
        )
        if self.checkpoint is not None:
            self.options = {}  # an adapter's base model is another source
            if self.checkpoint is not source:
                self.stack.enter_context(self.checkpoint)

    @property
    def changes_names(self) -> bool:
        """Whether the options make of a library's own files something else than it would read."""
        return not self.options.keys() <= WriteOptions.__annotations__.keys()

    def stand_in(self, folder: Any, subfolder: str | None, variant: str | None) -> str | None:
        """A file name for the weights in this folder, if the library cannot find them itself."""
        path = os.path.normpath(os.path.join(str(folder), subfolder or ""))
        if self.checkpoint is not None and f"{path}/".startswith(f"{self.name}/"):
            tensors = tensors_of(self.checkpoint)
        elif os.path.isdir(path) and not is_native(path):
            try:
                tensors = tensors_of(self.stack.enter_context(Checkpoint(path, **self.options)))
            except OSError as error:
                if error.errno == errno.ENODATA:
                    return None
                raise
        else:
            return None
        if variant is not None:
            raise ValueError(f"{self.origin}: it has no variant {variant!r}, only its own weights")
        return self.register(path, tensors)

    def register(self, folder: str, tensors: dict[str, LazyTensor] | None) -> str:
        file = os.path.join(folder, STAND_IN)
        self.found[file,] = tensors
        return file

    def tensors(self, files: Iterable[Path]) -> dict[str, LazyTensor] | None:
        """None for pickles with objects in them, such as quantized tensors: the library's job."""
        key = tuple(map(os.fsdecode, files))
        if key not in self.found:
            self.found[key] = None
            can_leave = not self.changes_names and not key[0].endswith(".safetensors")
            try:
                checkpoint = self.stack.enter_context(Checkpoint(list(key), **self.options))
            except OSError as error:
                if not can_leave or error.errno != errno.ENOTSUP:
                    raise
            else:
                if not (can_leave and checkpoint.value_names):
                    self.found[key] = tensors_of(checkpoint)
        return self.found[key]

    def require(self, model: Any, missing: Iterable[str], unused: Iterable[str]) -> None:
        """The libraries only log that they made up the weights that they did not find."""
        if self.strict and (names := some(missing)):
            instead = f" It has {others}, which did not match." if (others := some(unused)) else ""
            raise KeyError(
                f"{self.origin}: {type(model).__name__} needs {names}.{instead} Use select and "
                "strip to make names match, or strict=False to leave these weights untrained."
            )


def tensors_of(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    return {name.replace(COMPILED, ""): lazy for name, lazy in checkpoint.items()}


def some(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = len(listed) - NAMES_IN_MESSAGE
    return ", ".join(map(repr, listed[:NAMES_IN_MESSAGE])) + (f" and {more} more" * (more > 0))
