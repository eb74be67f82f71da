"""What ckptfs knows of PyTorch's and NumPy's arrays. Neither is imported until it is asked for."""

import functools
import importlib.util
import sys
from typing import Any, Literal, TypeAlias

from . import _core
from ._arguments import Dims

Framework: TypeAlias = Literal["torch", "numpy"]

F4, BF16, F32 = map(_core.dtype_parse, ("F4", "BF16", "F32"))
CASTABLE = frozenset(map(_core.dtype_parse, ("F64", "F32", "F16", "BF16")))
HUGE_PAGE = 2 << 20


def instance_of(value: object, module: str, name: str) -> bool:
    """isinstance() for an optional class: nothing is one while its module is not imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_dtensor(value: object) -> bool:
    return instance_of(value, "torch.distributed.tensor", "DTensor")


def interface_of(value: object) -> dict[str, Any] | None:
    """How a NumPy or CuPy array describes its memory."""
    cuda = getattr(value, "__cuda_array_interface__", None)
    return cuda or getattr(value, "__array_interface__", None)


def is_array(value: object) -> bool:
    if is_torch(value):
        return True
    return not instance_of(value, "numpy", "generic") and isinstance(interface_of(value), dict)


def is_stateful(value: object) -> bool:
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_state and not isinstance(value, type)


def local_tensor(tensor: Any) -> Any:
    with sys.modules["torch"].no_grad():
        return tensor.to_local().detach()


def memory_of(array: Any) -> tuple[Any, ...]:
    """Equal for tied arrays. The first item is equal for views of one tensor."""
    if not is_torch(array) or hasattr(array, "local_shards"):
        return (id(array),)
    local = local_tensor(array) if is_dtensor(array) else array
    storage = local.untyped_storage()
    return storage, local.storage_offset(), local.shape, local.stride(), local.dtype


@functools.cache
def plain_types() -> frozenset[type]:
    import torch

    return frozenset((torch.Tensor, torch.nn.Parameter))


def loaded_plain_types() -> frozenset[type]:
    """The same, without importing PyTorch."""
    return plain_types() if sys.modules.get("torch") else frozenset()


def has_own_memory(tensor: Any) -> bool:
    """False for a PyTorch tensor that wraps others, or that C cannot reach."""
    if type(tensor) not in plain_types():
        wraps = type(tensor).__torch_dispatch__
        if wraps is not sys.modules["torch"].Tensor.__torch_dispatch__:
            return False
    return bool(tensor.is_cpu or tensor.is_cuda)


def holds_its_values(tensor: Any) -> bool:
    """Whether the memory at a PyTorch tensor's address is simply its elements."""
    return has_own_memory(tensor) and not (tensor.is_conj() or tensor.is_neg())


def hold(tensor: Any) -> tuple[Any, int, int]:
    """The storage to keep while C works, the tensor's address in it, and the bytes from there on.

    Keeping the tensor is not enough: `tensor.data = other` in another thread frees its memory.
    FSDP frees a storage by shrinking it, and the tensor keeps its shape, so check the bytes.
    """
    storage, offset = tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize
    size = storage.nbytes()
    return storage, storage.data_ptr() + offset, size - offset if size > offset else 0


@functools.cache
def dtype_code(dtype: Any) -> int:
    """The library's number for a PyTorch or NumPy dtype; 0 if it has none."""
    return _core.dtype_parse(str(dtype))


@functools.cache
def torch_dtype(code: int) -> Any:
    """None if PyTorch lacks it."""
    import torch

    dtypes = (it for it in [*vars(torch).values()] if type(it) is torch.dtype)
    return next((it for it in dtypes if dtype_code(it) == code), None)


@functools.cache
def numpy_dtypes() -> dict[int, Any]:
    import numpy

    dtypes = {dtype_code(it): it for it in map(numpy.dtype, "?BbHhIiLlefdFD")}
    return dtypes | {BF16: dtypes[F32]}


def in_values(dims: Dims, dtype: int) -> Dims:
    """PyTorch counts F4 in pairs along the last dimension, and the library counts values."""
    return (*dims[:-1], dims[-1] * 2) if dtype == F4 and dims else dims


def as_torch(name: str, dtype: int, shape: Dims) -> tuple[Any, Dims]:
    """The dtype and shape that PyTorch gives a stored tensor."""
    native = torch_dtype(dtype)
    if dtype == F4 and shape and shape[-1] % 2 == 0:
        shape = (*shape[:-1], shape[-1] // 2)
    elif dtype == F4 or native is None:
        raise TypeError(f"tensor {name!r}: PyTorch cannot hold {describe(dtype, shape)}")
    return native, shape


def describe(dtype: int, shape: Dims) -> str:
    return f"{_core.dtype_name(dtype)} {list(shape)}"


class Allocator:
    """Makes the arrays that a call returns."""

    def __init__(self, framework: Framework | None, device: Any = "cpu", pin: bool = False) -> None:
        if framework is None:
            only_numpy = str(device) == "cpu" and not pin and not importlib.util.find_spec("torch")
            framework = "numpy" if only_numpy else "torch"
        self.framework, self.pin = framework, pin
        self.device: Any = "cpu"
        self.cuda = False
        if framework == "torch":
            import torch

            self.device = torch.device(device)
            self.cuda = self.device.type == "cuda"
            if self.cuda and self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            if not self.cuda and self.device.type != "cpu":
                raise ValueError(f"device: {device!r} is neither the CPU nor a CUDA device")
            self._empty: Any = functools.partial(torch.empty, device=self.device, pin_memory=pin)
        elif framework == "numpy" and str(device) == "cpu" and not pin:
            import numpy

            self._empty = numpy.empty
        else:
            raise ValueError("framework: use 'torch', or 'numpy' for ordinary host memory")

    def layout(self, name: str, dtype: int, shape: Dims) -> tuple[Any, Dims]:
        if self.framework == "torch":
            return as_torch(name, dtype, shape)
        if dtype not in numpy_dtypes():
            raise TypeError(f"tensor {name!r}: NumPy cannot hold {describe(dtype, shape)}")
        return numpy_dtypes()[dtype], shape

    def empty(self, name: str, dtype: int, shape: Dims) -> Any:
        if self.framework == "numpy":  # it asks for huge pages itself
            return self._empty(shape, self.layout(name, dtype, shape)[0])
        native, shape = as_torch(name, dtype, shape)
        array = self._empty(size=shape, dtype=native)  # PyTorch parses the keyword much faster
        if not self.cuda and array.nbytes > HUGE_PAGE:
            _core.prefer_huge_pages(array.data_ptr(), array.nbytes)
        return array

    def wrap(self, name: str, dtype: int, shape: Dims, buffer: Any) -> Any:
        """An array over the buffer's own memory."""
        native, shape = self.layout(name, dtype, shape)
        if dtype_code(native) != dtype:
            raise TypeError(f"tensor {name!r}: NumPy cannot map {describe(dtype, shape)}")
        return sys.modules[self.framework].frombuffer(buffer, dtype=native).reshape(shape)
