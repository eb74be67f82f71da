"""Unpickles plain data and NumPy's arrays and scalars, and nothing that could run a file's code.

torch.load(weights_only=True) refuses NumPy's objects and protocols above 2, and needs PyTorch.
"""

from __future__ import annotations

import collections
import importlib
import io
import pickle
import re
import types
import zipfile
from typing import Any, ClassVar

SIMPLE_DTYPE = re.compile("[biufcSU][0-9]{1,6}")  # no pointers to objects, and no fields


def numpy() -> Any:
    return importlib.import_module("numpy")


def make_dtype(code: str, *_: object) -> Any:
    if not SIMPLE_DTYPE.fullmatch(code):
        raise pickle.UnpicklingError(f"dtype {code}")
    return numpy().dtype(code, False, True)


def from_buffer(data: bytes, dtype: Any, shape: Any, order: str = "C", axes: Any = None) -> Any:
    flat = numpy().frombuffer(bytearray(memoryview(data)), dtype)
    return flat.reshape(shape).transpose(axes) if axes else flat.reshape(shape, order=order)


# These stand in for what would take a codec, a size or an address from the file.
MAKERS: dict[str, Any] = {
    "_codecs.encode": lambda text, codec: str.encode(text, {"latin1": "latin1"}[codec]),
    "builtins.bytes": lambda: b"",
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "numpy.dtype": make_dtype,
    "numpy.ndarray": NotImplemented,  # only named, as the class to make
    "numpy._core.multiarray._reconstruct": lambda kind, *_: {NotImplemented: numpy().empty(0)}[
        kind
    ],
    "numpy._core.multiarray.scalar": lambda dtype, data: from_buffer(data, dtype, ())[()],
    "numpy._core.numeric._frombuffer": from_buffer,
}
CONTAINERS = (dict, frozenset, list, set, tuple, collections.deque)
CLASSES: dict[str, Any] = {
    f"{kind.__module__}.{kind.__name__}": kind
    for kind in (
        *(*CONTAINERS, complex, float, int, slice),
        *(collections.Counter, collections.OrderedDict, collections.defaultdict),
    )
}


class Unpickler(pickle._Unpickler):
    """The one written in Python, since only there can BUILD be kept from setting attributes."""

    stack: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("__builtin__", "builtins").replace("numpy.core.", "numpy._core.")
        path = f"{module}.{'int' if name == 'long' else name}"
        if module != "torch":
            return CLASSES.get(path) or MAKERS[path]
        torch = importlib.import_module("torch")
        found = vars(torch)[name]
        if name not in ("Size", "device") and not isinstance(found, torch.dtype):
            raise pickle.UnpicklingError(path)
        return found

    def load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, numpy().dtype):
            # Only the byte order is taken: the rest could make NumPy see pointers in the data.
            state = target.newbyteorder(state[1]).__reduce__()[2]
        elif type(target) is not numpy().ndarray:
            raise pickle.UnpicklingError("an object with attributes")
        elif target.size:
            # NumPy would free the old data, even under views of it.
            raise pickle.UnpicklingError("an array that is filled twice")
        target.__setstate__(state)

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {pickle.BUILD[0]: load_build}


def refuse_makers(value: Any, seen: set[int]) -> None:
    """A value may name a class, such as numpy.ndarray, and must not get its stand-in instead."""
    if value is NotImplemented or isinstance(value, types.FunctionType):
        raise pickle.UnpicklingError("a class or a function")
    if isinstance(value, CONTAINERS) and id(value) not in seen:
        seen.add(id(value))
        items = (*value, *value.values()) if isinstance(value, dict) else value
        for item in (getattr(value, "default_factory", None), *items):
            refuse_makers(item, seen)


def load_plain(blob: bytes) -> Any:
    """What torch.load gives for the blob. Raises any exception if that is not plain data."""
    with zipfile.ZipFile(io.BytesIO(blob)) as archive:
        (member,) = (it for it in archive.infolist() if it.filename.endswith("/data.pkl"))
        if member.compress_type != zipfile.ZIP_STORED:
            raise pickle.UnpicklingError("a compressed zip")
        stream = io.BytesIO(archive.read(member))
    value = Unpickler(stream, encoding="utf-8").load()
    refuse_makers(value, set())
    return value
