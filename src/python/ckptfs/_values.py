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
from ._plain import load_plain


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands in for a value that cannot be rebuilt without running code from the checkpoint."""

    text: str
    blob: bytes | None = dataclasses.field(default=None, repr=False)  # so that save() loses nothing
    whole: bool = dataclasses.field(default=True, repr=False)  # False if the rest is in its file


def read_value(
    handle: _core.Handle, index: int, like: object = None, weights_only: bool = True
) -> Any:
    """The value, or an Opaque. `like` tells tuples from lists where the stored form cannot."""
    blob = _core.read_value(handle, index, True)
    if blob is not None:
        if weights_only or not importlib.util.find_spec("torch"):
            with contextlib.suppress(Exception):
                return load_plain(blob)
        if importlib.util.find_spec("torch"):
            import torch

            with contextlib.suppress(*[pickle.UnpicklingError] * weights_only):
                return torch.load(io.BytesIO(blob), map_location="cpu", weights_only=weights_only)
    text = (_core.read_value(handle, index, False) or b"").decode(errors="surrogateescape")
    text = text.removesuffix("\n")
    if blob is not None:
        # The text has lost types. Only a NumPy scalar, where NumPy is missing, can do without.
        with contextlib.suppress(ValueError):
            if isinstance(number := json.loads(text), int | float):
                return number
        return Opaque(text, blob)
    if _core.format(handle) != "torch":
        return from_text(text, like)
    with contextlib.suppress(ValueError):
        return json.loads(text)
    return Opaque(text, whole=False)


def from_text(text: str, like: object) -> Any:
    """A value that was written to a pack as text alone."""
    with contextlib.suppress(ValueError):
        return typed_like(json.loads(text), like)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    dtypes = {str(it): it for it in torch_dtypes().values()} if sys.modules.get("torch") else {}
    return dtypes.get(text, Opaque(text))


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


def is_rewritten(blob: bytes) -> bool:
    """Whether the library made it of a part of a torch.save file, by its first member's name."""
    return blob.startswith(b"ckptfs/", 30)


def to_blob(value: object) -> bytes:
    buffer = io.BytesIO()
    sys.modules["torch"].save(value, buffer)
    return buffer.getvalue()


def stored_forms(name: str, value: object) -> tuple[str | None, bytes | None]:
    """The text or the blob to write. The library renders a blob's text when asked for it."""
    if isinstance(value, Opaque):
        if not value.whole:
            raise TypeError(f"value {name!r}: only its description was loaded; leave it out")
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
