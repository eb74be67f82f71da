"""The entries that are not tensors, to and from their stored forms."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import enum
import importlib.util
import io
import json
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from . import _core
from ._plain import TooLargeError, load_checked, load_plain, require_weights_only

SMALL_PICKLE = 4096  # beside a longer one, what torch.save adds does not count


class Kind(enum.IntEnum):
    """The catalog's enum value_kind."""

    UNSTATED, JSON, PICKLED, PLAIN, DESCRIBED = range(5)


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Stands in for a value that cannot be rebuilt without running code from the checkpoint."""

    text: str
    blob: bytes | None = dataclasses.field(default=None, repr=False)  # so that save() loses nothing
    whole: bool = dataclasses.field(default=True, repr=False)  # False if the rest is in its file


def read_value(handle: _core.Handle, index: int, like: object, weights_only: bool) -> Any:
    """The value, or an Opaque. `like` tells tuples from lists where the stored form cannot."""
    kind = _core.value_kind(handle, index)
    if kind == Kind.JSON:
        return json.loads(read_text(handle, index))
    if kind == Kind.DESCRIBED:
        return Opaque(read_text(handle, index), whole=False)
    blob = _core.read_value(handle, index, True)
    if blob is None:
        return from_text(read_text(handle, index), like)
    if kind == Kind.PLAIN:
        with contextlib.suppress(Exception):
            return load_checked(blob)
    if (value := from_blob(blob, weights_only)) is not Opaque:
        return value
    # The text has lost types. Only a NumPy scalar, where NumPy is missing, can do without.
    text = read_text(handle, index)
    with contextlib.suppress(ValueError):
        if isinstance(number := json.loads(text), int | float):
            return number
    return Opaque(text, blob)


def read_text(handle: _core.Handle, index: int) -> str:
    text = _core.read_value(handle, index, False) or b""
    return text.decode(errors="surrogateescape").removesuffix("\n")


def from_blob(blob: bytes, weights_only: bool) -> Any:
    """The class Opaque if the value cannot be rebuilt."""
    if weights_only or not importlib.util.find_spec("torch"):
        with unless_too_large():
            return load_plain(blob)
        with unless_too_large():
            require_weights_only(blob)
            return torch_load(blob, weights_only=True)
        return Opaque
    return torch_load(blob, weights_only=False)


@contextlib.contextmanager
def unless_too_large() -> Iterator[None]:
    """Suppresses any other exception."""
    try:
        yield
    except TooLargeError:
        raise
    except Exception:
        pass


def torch_load(blob: bytes, weights_only: bool) -> Any:
    import torch

    return torch.load(io.BytesIO(blob), map_location="cpu", weights_only=weights_only)


def from_text(text: str, like: object) -> Any:
    """A value that was written to a pack as text alone, with no word of its kind."""
    with contextlib.suppress(ValueError):
        return typed_like(json.loads(text), like)
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(text)
    torch = sys.modules.get("torch")
    dtypes = [it for it in vars(torch).values() if type(it) is torch.dtype] if torch else []
    return {str(it): it for it in dtypes}.get(text, Opaque(text))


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


class HoldsTensorError(Exception):
    pass


class TensorlessPickler(pickle.Pickler):
    """Writes the pickle that torch.save would."""

    def reducer_override(self, value: object) -> Any:
        torch = sys.modules.get("torch")
        if torch and (torch.is_tensor(value) or torch.is_storage(value)):
            raise HoldsTensorError
        return NotImplemented


def stored_forms(name: str, value: object) -> tuple[Kind, str | None, bytes | None]:
    """The kind, text and blob to write. The library renders a blob's text when asked for it."""
    if isinstance(value, Opaque):
        if not value.whole:
            raise TypeError(f"value {name!r}: only its description was loaded; leave it out")
        return Kind.PICKLED if value.blob else Kind.UNSTATED, value.text, value.blob
    buffer = io.BytesIO()
    try:
        TensorlessPickler(buffer, 2).dump(value)
    except HoldsTensorError:
        return Kind.PICKLED, None, to_blob(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(f"value {name!r} cannot be pickled: {error}") from error
    data = buffer.getvalue()
    small, has_class = (
        len(data) <= SMALL_PICKLE,
        isinstance(value, dict) and type(value) is not dict,
    )
    if small and not has_class and (text := _core.pickle_to_json(data)):
        return Kind.JSON, text, None
    if sys.modules.get("torch"):
        return Kind.PICKLED, None, _core.pickle_to_blob(data) if small else to_blob(value)
    if from_blob(blob := _core.pickle_to_blob(data), weights_only=True) is Opaque:
        raise TypeError(f"value {name!r}: without PyTorch it must be plain data")
    return Kind.PICKLED, None, blob
