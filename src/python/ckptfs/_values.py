"""The entries that are not tensors, to and from their stored forms."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib.util
import io
import json
import pickle
import sys
from typing import Any

from . import _core


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands in for a value that cannot be rebuilt without running code from the checkpoint."""

    text: str


def read_value(
    handle: _core.Handle, index: int, like: object = None, weights_only: bool = True
) -> Any:
    """The value, or an Opaque. `like` tells tuples from lists where the stored form cannot."""
    blob = _core.read_value(handle, index, True) if importlib.util.find_spec("torch") else None
    if blob is not None:
        import torch

        with contextlib.suppress(*[pickle.UnpicklingError] * weights_only):
            return torch.load(io.BytesIO(blob), map_location="cpu", weights_only=weights_only)
    text = (_core.read_value(handle, index, False) or b"").decode(errors="surrogateescape")
    with contextlib.suppress(ValueError):
        return with_tuples(json.loads(text), like)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    return Opaque(text.removesuffix("\n"))


def with_tuples(value: Any, like: Any) -> Any:
    if not isinstance(value, list) or not isinstance(like, list | tuple):
        return value
    items = [
        with_tuples(item, like[min(i, len(like) - 1)] if like else None)
        for i, item in enumerate(value)
    ]
    return tuple(items) if isinstance(like, tuple) else items


def to_blob(value: object) -> bytes:
    buffer = io.BytesIO()
    sys.modules["torch"].save(value, buffer)
    return buffer.getvalue()


def stored_forms(name: str, value: object) -> tuple[str | None, bytes | None]:
    """The text or the blob to write. The library renders a blob's text when asked for it."""
    if isinstance(value, Opaque):
        return value.text, None
    if sys.modules.get("torch"):
        return None, to_blob(value)
    try:
        return json.dumps(value), None
    except TypeError as error:
        raise TypeError(f"value {name!r}: without PyTorch it must be JSON: {error}") from None
