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
from ._arrays import instance_of, torch_dtypes


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands in for a value that cannot be rebuilt without running code from the checkpoint."""

    text: str
    blob: bytes | None = dataclasses.field(default=None, repr=False)  # so that save() loses nothing


def read_value(
    handle: _core.Handle, index: int, like: object = None, weights_only: bool = True
) -> Any:
    """The value, or an Opaque. `like` tells tuples from lists where the stored form cannot."""
    blob = _core.read_value(handle, index, True)
    if blob is not None and importlib.util.find_spec("torch"):
        import torch

        with contextlib.suppress(*[pickle.UnpicklingError] * weights_only):
            return torch.load(io.BytesIO(blob), map_location="cpu", weights_only=weights_only)
    text = (_core.read_value(handle, index, False) or b"").decode(errors="surrogateescape")
    with contextlib.suppress(ValueError):
        return typed_like(json.loads(text), like)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    text = text.removesuffix("\n")
    dtypes = {str(it): it for it in torch_dtypes().values()} if sys.modules.get("torch") else {}
    return dtypes.get(text, Opaque(text, blob))


def typed_like(value: Any, like: Any) -> Any:
    """JSON has only lists and text keys, so they take the types that `like` has in their places."""
    if isinstance(value, dict) and isinstance(like, dict):
        own = {str(key): key for key in like}
        items = ((own.get(key, key), item) for key, item in value.items())
        return {key: typed_like(item, like.get(key)) for key, item in items}
    if not isinstance(value, list) or not isinstance(like, list | tuple | set | frozenset):
        return value
    models = [*like] or [None]
    last = len(models) - 1
    return rebuilt(like, [typed_like(item, models[min(i, last)]) for i, item in enumerate(value)])


def rebuilt(container: Any, items: list[Any]) -> Any:
    """A container of the same type, which may be a named tuple."""
    return getattr(container, "_make", type(container))(items)


def to_blob(value: object) -> bytes:
    buffer = io.BytesIO()
    sys.modules["torch"].save(value, buffer)
    return buffer.getvalue()


def stored_forms(name: str, value: object) -> tuple[str | None, bytes | None]:
    """The text or the blob to write. The library renders a blob's text when asked for it."""
    if isinstance(value, Opaque):
        return value.text, value.blob
    if sys.modules.get("torch"):
        return None, to_blob(value)
    # JSON is what other programs read, but it has no tuples, sets or bytes.
    with contextlib.suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value and not is_json(value):
            return repr(value), None
    try:
        return json.dumps(value, default=numpy_item), None
    except TypeError as error:
        raise TypeError(f"value {name!r}: without PyTorch it must be plain data: {error}") from None


def is_json(value: object) -> bool:
    if isinstance(value, list):
        return all(map(is_json, value))
    return isinstance(value, str | int | float | None) or value == {}


def numpy_item(value: Any) -> Any:
    if not instance_of(value, "numpy", "generic") or type(value.item()) is type(value):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.item()
