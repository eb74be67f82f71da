"""What load_into needs to know of a torch.nn.Module."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._arrays import is_dtensor, is_torch, memory_of, plain_types

COMPILED = "_orig_mod."  # what torch.compile() adds to names
EXTRA_STATE = "_extra_state"
LOADERS = "_load_from_state_dict", "load_state_dict"
SAVERS = "state_dict", "_save_to_state_dict", "get_extra_state", "set_extra_state"


def overrides(owner: Any, names: Iterable[str]) -> list[Any]:
    """The methods of a module or its class that are not Module's own."""
    base = sys.modules["torch"].nn.Module
    methods = ((getattr(owner, name), getattr(base, name)) for name in names)
    return [it for it, own in methods if getattr(it, "__func__", it) is not own]


@functools.lru_cache(maxsize=1024)
def is_plain(kind: type) -> bool:
    """BatchNorm's loader only supplies a missing entry, and then load_state_dict() is used."""
    norm = sys.modules["torch"].nn.BatchNorm1d._load_from_state_dict
    return all(it is norm for it in overrides(kind, (LOADERS[0], *SAVERS)))


def gather(module: Any, prefix: str, state: dict[str, Any]) -> bool:
    """Makes the state dict, unless loading it would take more than copying each tensor."""
    own = module.__dict__
    if (
        not is_plain(module.__class__)
        or own["_load_state_dict_pre_hooks"]
        or own["_load_state_dict_post_hooks"]
        or own["_state_dict_hooks"]
        or own["_state_dict_pre_hooks"]
        or "_load_from_state_dict" in own
        or "state_dict" in own
    ):
        return False
    for name, tensor in module._parameters.items():
        if tensor is not None:
            state[prefix + name] = tensor
    for name, tensor in module._buffers.items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            state[prefix + name] = tensor
    for name, child in module._modules.items():
        if child is not None and not gather(child, f"{prefix}{name}.", state):
            return False
    return True


def state_of(module: Any) -> tuple[dict[str, Any], bool]:
    """The module's state dict, and whether filling that in place is all that a load does."""
    state: dict[str, Any] = {}
    if not overrides(module, LOADERS[1:]) and gather(module, "", state):
        return state, True
    return module.state_dict(keep_vars=True), False


def takers(name: str, part: Any) -> list[Any]:
    """The hooks and overrides to which a load gives the entries of a part and of all in it."""
    hooks = part._load_state_dict_pre_hooks.values()
    return [*overrides(part, LOADERS[:1] if name else LOADERS), *hooks]


def loading_code(module: Any) -> bool:
    """Whether a load would run any hook or override."""
    parts = module.named_modules(remove_duplicate=False)
    return any(takers(name, it) or it._load_state_dict_post_hooks for name, it in parts)


def is_foreign(function: Any) -> bool:
    """Whether it is not PyTorch's own. Either of the two names may be that of a decorator."""
    function = getattr(function, "hook", function)
    home = getattr(function, "__globals__", {}).get("__name__")
    names = home, getattr(function, "__module__", None)
    return any(str(it).partition(".")[0] != "torch" for it in names)


class Exposure:
    """What a load shows to code that is not PyTorch's own, by the names of a module's parts.

    Such code may give a tensor to another thread or to an extension, where no torch function mode
    sees it. So it must find every tensor read, and every copy done.
    """

    def __init__(self, module: Any) -> None:
        self.shown: set[str] = set()  # it may get their entries
        self.awaited: set[str] = set()  # it runs in their own load, or right after
        self.visit("", module, None)

    def visit(self, name: str, part: Any, renamer: str | None) -> str:
        """Returns the last part to load. Under a `renamer`, a key does not tell whose it is."""
        functions, last = takers(name, part), name
        if functions and renamer is None:
            renamer = name
        if renamer is not None and any(map(is_foreign, functions)):
            self.shown.add(renamer)
        if any(map(is_foreign, functions + overrides(part, ["set_extra_state"]))):
            self.awaited.add(name)
        for key, child in part._modules.items():
            if child is not None:
                last = self.visit(f"{name}.{key}" if name else key, child, renamer)
        if any(map(is_foreign, part._load_state_dict_post_hooks.values())):
            self.awaited.add(last)
        return last

    def shows(self, key: str) -> bool:
        return "" in self.shown or not self.shown.isdisjoint(paths_to(key))


def paths_to(key: str) -> Iterator[str]:
    """For "a.b.c": "a", "a.b" and "a.b.c"."""
    return itertools.accumulate(key.split("."), "{}.{}".format)


def is_lazy(tensor: object) -> bool:
    return isinstance(tensor, sys.modules["torch"].nn.parameter.UninitializedTensorMixin)


def tensors_of(module: Any) -> Iterator[tuple[str, Any]]:
    """Those that its state dict leaves out too."""
    for name, part in module.named_modules():
        for table in part._parameters, part._buffers, vars(part):
            yield from ((f"{name}.{k}".lstrip("."), it) for k, it in table.items() if is_torch(it))


def unset_tensors(module: Any, filled: Iterable[Any]) -> list[str]:
    """The names of the tensors on the meta device that a load would give no values."""
    known = {memory_of(it) for it in filled}
    meta = ((name, it) for name, it in tensors_of(module) if it.is_meta and not is_lazy(it))
    return [name for name, it in meta if it.numel() and memory_of(it) not in known]


def materialise(module: Any, place: Callable[[Any], Any], undo: contextlib.ExitStack) -> None:
    """Gives memory to the tensors on the meta device. They remain the same objects, ties too."""
    torch, storages = sys.modules["torch"], {}
    for _, old in tensors_of(module):
        if not old.is_meta or is_lazy(old):
            continue
        if is_dtensor(old) or type(old) not in plain_types():
            new = torch.empty_like(old, device=place(old))
        else:
            if (meta := old.untyped_storage()) not in storages:
                storages[meta] = torch.UntypedStorage(meta.nbytes(), device=place(old))
            new = torch.empty(0, dtype=old.dtype, device=place(old))
            new.set_(storages[meta], old.storage_offset(), old.shape, old.stride())
        new.requires_grad_(old.requires_grad)
        new.__class__, new.__dict__ = type(old), vars(old) | vars(new)
        torch.utils.swap_tensors(old, new)
        undo.callback(torch.utils.swap_tensors, old, new)


def back_up_attributes(module: Any, undo: contextlib.ExitStack) -> None:
    for part in module.modules():
        for table in part._parameters, part._buffers, part._modules, vars(part):
            if isinstance(table, dict):
                undo.callback(table.update, table.copy())
                undo.callback(table.clear)


def back_up_values(arrays: Iterable[Any], undo: contextlib.ExitStack) -> None:
    for it in {id(it): it for it in arrays}.values():
        if not is_torch(it):
            undo.callback(it.__setitem__, ..., it.copy())
        elif is_lazy(it):
            undo.callback(setattr, it, "__class__", type(it))
            undo.callback(setattr, it, "data", it.data)
        else:
            data = it.detach()
            undo.callback(data.copy_, data.to(it.device if is_dtensor(it) else "cpu", copy=True))
            if type(it) in plain_types():
                undo.callback(setattr, it, "data", data)
