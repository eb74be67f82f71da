"""Unpickles plain data and NumPy's arrays and scalars, and nothing that could run a file's code.

torch.load(weights_only=True) refuses NumPy's objects and protocols above 2, and needs PyTorch.
Nor does it bound the memory and time that a pickle may ask for.
"""

from __future__ import annotations

import collections
import functools
import importlib
import io
import math
import pickle
import re
import sys
import types
import zipfile
from _compat_pickle import IMPORT_MAPPING
from collections.abc import Callable
from typing import Any, ClassVar

from ._arrays import instance_of

# Through its memo, a small pickle can have one object copied or hashed over and over.
MAX_EXPANSION = 256  # bytes that may be worked on, for each byte of a blob
OBJECT_COST = 64
WIDEST_ELEMENT = 16

REWRITTEN = b"ckptfs/data.pkl"
FIRST_NAME_AT = 30  # in a zip

SIMPLE_DTYPE = re.compile("[biufcSU][0-9]{1,6}")  # no pointers to objects, and no fields


def numpy() -> Any:
    return importlib.import_module("numpy")


def is_ndarray(value: object) -> bool:
    return instance_of(value, "numpy", "ndarray")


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


class TooLargeError(pickle.UnpicklingError):
    pass


def path_of(module: str, name: str) -> str:
    module = IMPORT_MAPPING.get(module, module).replace("numpy.core.", "numpy._core.")
    return f"{module}.{'int' if name == 'long' else name}"


def paying(opcode: bytes, operands: slice, target: type = object) -> dict[int, Any]:
    """An entry of the dispatch table, for an opcode that copies or hashes a part of the stack."""
    run: Callable[[Any], None] = pickle._Unpickler.dispatch[opcode[0]]

    def load(self: Unpickler) -> None:
        if target is not object:
            below = self.stack[-3] if opcode == pickle.SETITEM else self.metastack[-1][-1]
            if not isinstance(below, target):
                raise pickle.UnpicklingError("items that do not suit their container")
        for operand in self.stack[operands]:
            self.pay_for(operand)
        run(self)

    return {opcode[0]: load}


class Unpickler(pickle._Unpickler):
    """The one written in Python, since only there can an opcode be checked before it runs."""

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, data: bytes, blob_size: int) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self.allowance = MAX_EXPANSION * blob_size

    def pay_for(self, value: Any) -> None:
        """For all that copying or hashing it can touch, which a dict's values are not."""
        elements = math.prod(n or 1 for n in value.shape) if is_ndarray(value) else 0
        self.allowance -= max(OBJECT_COST, sys.getsizeof(value), WIDEST_ELEMENT * elements)
        if self.allowance < 0:
            raise TooLargeError(f"its pickle expands past {MAX_EXPANSION} times its size")
        if isinstance(value, CONTAINERS):
            for item in value:
                self.pay_for(item)

    def find_class(self, module: str, name: str) -> Any:
        path = path_of(module, name)
        if module != "torch":
            return CLASSES.get(path) or MAKERS[path]
        torch = importlib.import_module("torch")
        found = vars(torch)[name]
        if name not in ("Size", "device") and not isinstance(found, torch.dtype):
            raise pickle.UnpicklingError(path)
        return found

    def load_build(self) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        self.pay_for(state)
        self.build(target, state)

    def build(self, target: Any, state: Any) -> None:
        if isinstance(target, numpy().dtype):
            # Only the byte order is taken: the rest could make NumPy see pointers in the data.
            state = target.newbyteorder(state[1]).__reduce__()[2]
        elif not is_ndarray(target):
            raise pickle.UnpicklingError("an object with attributes")
        elif target.size:
            # NumPy would free the old data, even under views of it.
            raise pickle.UnpicklingError("an array that is filled twice")
        target.__setstate__(state)

    def load_bytearray8(self) -> None:
        """Python's own allocates the stated length before it reads."""
        self.dispatch[pickle.BINBYTES8[0]](self)
        self.stack[-1] = bytearray(self.stack[-1])

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        # Python pickles no plain data with these.
        **dict.fromkeys(pickle.INST + pickle.OBJ + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.DICT),
        **paying(pickle.REDUCE, slice(-1, None)),
        **paying(pickle.FROZENSET, slice(None)),
        **paying(pickle.ADDITEMS, slice(None), set),
        **paying(pickle.SETITEM, slice(-2, -1), dict),
        **paying(pickle.SETITEMS, slice(None, None, 2), dict),
        pickle.BUILD[0]: load_build,
        pickle.BYTEARRAY8[0]: load_bytearray8,
    }


class Tensor:
    """Stands in for one in a rehearsal, with the size of its elements if they were copied."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __sizeof__(self) -> int:
        return self.size


class Rehearsal(Unpickler):
    """Pays for what torch.load would do, with stand-ins for all that is not plain data."""

    def find_class(self, module: str, name: str) -> Any:
        path = path_of(module, name)
        if path in CLASSES or path == "torch.Size" or (path in MAKERS and "numpy" not in path):
            return super().find_class(module, name)
        if path == "torch._tensor._rebuild_from_type_v2":
            return lambda function, kind, args, state: function(*args)
        if path.startswith(("torch._utils._rebuild", "torch.nn.parameter.")):
            return functools.partial(self.rebuild, path)
        if path.startswith("torch.") and path.endswith(("Tensor", "Storage")):
            return None  # PyTorch only names these, and a call would take a size
        return lambda *_: object()

    def rebuild(self, path: str, *args: Any) -> Tensor:
        if "_rebuild_tensor" not in path and "_rebuild_qtensor" not in path:
            return Tensor(sum(map(sys.getsizeof, args)))
        tensor = Tensor(WIDEST_ELEMENT * sys.modules["torch"].Size(args[2]).numel())
        if "qtensor" in path:  # any other is only a view of its storage
            self.pay_for(tensor)
        return tensor

    def persistent_load(self, pid: Any) -> object:
        self.pay_for(pid)
        return object()

    def build(self, target: Any, state: Any) -> None:
        if isinstance(target, dict):
            vars(target).update(state)
        elif type(target) is not object:
            raise pickle.UnpicklingError("a tensor that is given a new size")

    dispatch: ClassVar[dict[int, Any]] = Unpickler.dispatch | {
        pickle.NEWOBJ[0]: Unpickler.dispatch[pickle.REDUCE[0]]
    }


class FastUnpickler(pickle.Unpickler):
    """The one written in C. It checks nothing, so it is only for what the library has checked."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in ("builtins.set", "_codecs.encode", "torch.Size"):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


def refuse_makers(value: Any, seen: set[int]) -> None:
    """A value may name a class, such as numpy.ndarray, and must not get its stand-in instead."""
    if value is NotImplemented or isinstance(value, types.FunctionType):
        raise pickle.UnpicklingError("a class or a function")
    if isinstance(value, CONTAINERS) and id(value) not in seen:
        seen.add(id(value))
        items = (*value, *value.values()) if isinstance(value, dict) else value
        for item in (getattr(value, "default_factory", None), *items):
            refuse_makers(item, seen)


def is_rewritten(blob: bytes) -> bool:
    """Whether the library made it of a part of a torch.save file, by its first member's name."""
    return blob.startswith(REWRITTEN, FIRST_NAME_AT)


def rewritten_pickle(blob: bytes) -> bytes:
    """With the rest of the zip after it, which no unpickler reads."""
    return blob[FIRST_NAME_AT + len(REWRITTEN) :]


def zipped_pickle(blob: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(blob)) as archive:
        members = archive.infolist()
        if sum(it.file_size for it in members) > len(blob):
            raise TooLargeError("its zip expands past its own size")
        (member,) = (it for it in members if it.filename.lower().endswith("/data.pkl"))
        with archive.open(member) as stream:
            return stream.read(member.file_size)


def load_checked(blob: bytes) -> Any:
    """For a blob that the library has just written, of a value without objects.

    To write the value's text, it has walked all of it within its own limits of size and depth.
    """
    return FastUnpickler(io.BytesIO(rewritten_pickle(blob))).load()


def load_plain(blob: bytes) -> Any:
    """What torch.load gives for the blob. Raises any exception if that is not plain data."""
    data = rewritten_pickle(blob) if is_rewritten(blob) else zipped_pickle(blob)
    return load_pickle(data, len(blob))


def load_pickle(data: bytes, stored_size: int = 0) -> Any:
    """The same for a bare pickle."""
    value = Unpickler(data, stored_size or len(data)).load()
    refuse_makers(value, set())
    return value


def require_weights_only(blob: bytes) -> None:
    """Raises any exception unless torch.load(weights_only=True) may be given the blob."""
    data, torch = zipped_pickle(blob), importlib.import_module("torch")
    if torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(blob)):
        raise pickle.UnpicklingError("a class or a function")
    Rehearsal(data, len(blob)).load()
