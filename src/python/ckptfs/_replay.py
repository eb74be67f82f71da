"""Running a module's own load_state_dict() on tensors that have not been read.

A stand-in is a real tensor whose pages are untouched, so only PyTorch's own code may get one. If it
is only copied to a parameter, the copy joins one load that goes straight there. Any other use reads
it first. The copies so far are finished before any use of another tensor, and before foreign code.

A Recorder would not do here. Its tensors are of a class of their own and its loads start at once,
whereas load_into() writes nothing until all is checked, and may share its loads with a group.
"""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from . import _core
from ._arrays import as_torch, is_dtensor
from ._checkpoint import misfit
from ._modules import is_lazy, overrides
from ._writes import Fill, Source, Writes

GETTER = type(torch.Tensor.shape.__get__)  # type: ignore[attr-defined]
DESCRIBING = frozenset(
    ("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__", "__hash__")
)
FAILURE = "Error(s) in loading state_dict"
MISFIT = re.compile(r"size mismatch for (.*?): (.*)")


class Unread(NamedTuple):
    source: Source
    layout: tuple[Any, ...]


class Verdict(NamedTuple):
    """By key."""

    missing: list[str]
    unexpected: list[str]
    mismatched: dict[str, str]


def layout_of(tensor: Any) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def tensor_over(storage: Any, dtype: Any, shape: Any) -> Any:
    tensor: Any = torch.empty(0, dtype=dtype, device="cpu")
    return tensor.set_(storage, 0, shape)


def only_describes(function: Any) -> bool:
    if isinstance(function, GETTER) and function.__name__ == "__get__":
        return getattr(function.__self__, "__name__", "data") != "data"
    return getattr(function, "__name__", "") in DESCRIBING


class Versions(dict[str, Any]):
    """A state dict's `_metadata`, which PyTorch asks for each part just before it loads that."""

    def __init__(self, versions: dict[str, Any], replay: Replay) -> None:
        super().__init__(versions)
        self.replay = replay

    def get(self, name: str, default: Any = None) -> Any:
        self.replay.begin(name)
        return super().get(name, default)


def sharded_like(target: Any, whole: Any) -> Any:
    """For an entry that a hook has renamed, so that nothing told beforehand how to shard it."""
    from torch.distributed.tensor import distribute_tensor

    if type(whole) is not torch.Tensor or whole.shape != target.shape:
        return whole
    return distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)


class Replay(torch.overrides.TorchFunctionMode):
    def __init__(
        self, writes: Writes, before_writing: Callable[[], object], awaited: set[str]
    ) -> None:
        """`awaited` names the parts whose copies cannot wait, since foreign code is next."""
        super().__init__()
        self.writes, self.before_writing, self.awaited = writes, before_writing, awaited
        self.is_awaited = False
        self.unread: weakref.WeakKeyDictionary[Any, Unread] = weakref.WeakKeyDictionary()
        self.copies: list[Fill] = []

    def stand_in(self, name: str, source: Source) -> Any:
        dtype, shape = as_torch(name, _core.dtype_parse(source.dtype), source.shape)
        # torch.empty() touches the pages if deterministic algorithms are asked for.
        storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize)  # type: ignore[no-untyped-call]
        tensor = tensor_over(storage, dtype, shape)
        self.unread[storage] = Unread(source, layout_of(tensor))
        return tensor

    def unread_storage(self, tensor: Any) -> Any:
        """By its storage, since Parameter() makes an alias unseen."""
        with torch._C.DisableTorchFunctionSubclass():
            storage = tensor.untyped_storage() if torch._C._has_storage(tensor) else None
        return storage if storage is not None and storage in self.unread else None

    def read(self, storages: Sequence[Any]) -> None:
        fills: list[Fill] = []
        for storage in storages:
            if unread := self.unread.pop(storage, None):
                fills.append((unread.source, tensor_over(storage, *unread.layout[:2])))
        if fills:
            self.writes.run(self.writes.plan(fills))

    def defer(self, target: Any, given: Any) -> bool:
        storage = self.unread_storage(given) if isinstance(given, torch.Tensor) else None
        if storage is None or is_lazy(target) or self.unread_storage(target) is not None:
            return False
        source, layout = self.unread[storage]
        if layout != layout_of(given) or given.is_conj():
            return False
        if misfit(_core.dtype_parse(source.dtype), source.shape, target):
            return False
        self.copies.append((source, target))
        if self.is_awaited:
            self.finish_copies()
        return True

    def begin(self, part: str) -> None:
        self.is_awaited = part in self.awaited
        if self.is_awaited:
            with torch._C.DisableTorchFunction():
                self.finish_copies()

    def finish_copies(self) -> None:
        self.before_writing()
        self.queue_copies()
        self.writes.flush()

    def queue_copies(self) -> None:
        if self.copies:
            copies, self.copies = self.copies, []
            self.writes.pending.append(self.writes.plan(copies))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch._C._set_grad_enabled or only_describes(function):
            return function(*args, **kwargs)
        if function is torch.Tensor.copy_ and len(args) > 1 and self.defer(*args[:2]):
            return args[0]
        # What load_state_dict() calls instead, after torch.__future__ asks for swapping.
        is_load = function is torch.Tensor.module_load and not kwargs.get("assign")
        if is_load and self.defer(*args[:2]):
            return args[0].detach()
        tensors = (it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor))
        storages = [self.unread_storage(it) for it in tensors]
        self.read([it for it in storages if it is not None])
        # FSDP compares the storages of each parameter, and must not split the load by it.
        if any(it is None for it in storages) and function is not torch.Tensor.untyped_storage:
            self.finish_copies()
        if function is torch.Tensor.copy_ and len(args) > 1 and is_dtensor(args[0]):
            args = args[0], sharded_like(*args[:2]), *args[2:]
        return function(*args, **kwargs)

    def load(self, module: Any, state: Callable[[], Any], strict: bool) -> Verdict:
        """Leaves copies pending. `state` makes the dict, which only the module may keep."""
        verdict = Verdict([], [], {})

        def note(_: object, keys: Any) -> None:
            verdict.missing[:], verdict.unexpected[:] = keys

        # An override need not take `strict`, nor return the keys.
        options = {} if strict and overrides(module, ["load_state_dict"]) else {"strict": False}
        hooks = module._load_state_dict_post_hooks
        hooks[note] = note
        given = state()
        if self.awaited and not self.unread:
            self.finish_copies()  # of what was loaded before this module
        try:
            with self:
                module.load_state_dict(given, **options)
        except RuntimeError as error:
            if not str(error).startswith(FAILURE):
                raise
            for line in str(error).split("\n\t")[1:]:
                if found := MISFIT.match(line):
                    verdict.mismatched[found[1]] = found[2]
                elif not line.startswith(("Missing key(s)", "Unexpected key(s)")):
                    raise ValueError(f"{self.writes.checkpoint.path}: {error}") from error
        finally:
            del hooks[note]
        del given
        self.read([*self.unread])  # those that the module has kept
        self.queue_copies()
        return verdict
