"""A checkpoint's entries as load_into sees them, and what is wrong with a destination."""

from __future__ import annotations

import bisect
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

from . import _core
from ._arguments import Dims
from ._arrays import (
    Allocator,
    as_torch,
    is_array,
    is_dtensor,
    is_torch,
    loaded_plain_types,
)
from ._checkpoint import Checkpoint, misfit
from ._keys import versions_of
from ._modules import COMPILED, EXTRA_STATE
from ._ranks import MARK
from ._shards import is_sharded
from ._values import Opaque
from ._writes import Source

NAMES_IN_MESSAGE = 8
NEEDS_CODE = "is not plain data; if you trust it, weights_only=False unpickles it"


@functools.cache
def on_cpu() -> Any:
    """What a new tensor is to be like if it belongs on the CPU, whatever `device` is."""
    return sys.modules["torch"].empty(0, device="cpu")


def device_for(tensor: Any, device: Any) -> Any:
    """Where the tensor is, or is to be if it is on the meta device."""
    if not tensor.is_meta:
        return tensor.device
    return device or (tensor.device_mesh.device_type if is_dtensor(tensor) else "cpu")


class Stored:
    """A checkpoint's entries, with an account of those that a destination takes or lacks."""

    def __init__(
        self, checkpoint: Checkpoint, strict: bool, weights_only: bool, device: Any
    ) -> None:
        self.checkpoint, self.strict = checkpoint, strict
        self.weights_only, self.device = weights_only, device
        self.unused = checkpoint._tensors | checkpoint._values
        self.missing: list[str] = []
        self.mismatched: dict[str, str] = {}
        self.left_over: list[str] = []  # stored for a module that has no place for them
        self.is_astray = False  # whether a module knows none of the names stored for it
        self.plain_types = loaded_plain_types()
        self.handle = checkpoint._handle
        self.unstored = "" if COMPILED in "".join(checkpoint) else COMPILED

    def has(self, name: str) -> bool:
        return name in self.checkpoint._tensors or name in self.checkpoint._values

    def under(self, prefix: str) -> list[str]:
        if not prefix:
            return [*self.checkpoint._tensors, *self.checkpoint._values]
        names, end = self.sorted_names, prefix[:-1] + "/"  # the character after a dot
        return names[bisect.bisect_left(names, prefix) : bisect.bisect_left(names, end)]

    def is_leaf(self, name: str) -> bool:
        """Where one rank saved an empty list, another may have saved items."""
        if not self.has(name):
            return False
        savers = self.checkpoint._savers(name)
        return not savers or self.checkpoint._rank in savers.ranks or not self.under(name + ".")

    def share_of(self, prefix: str, may_be_empty: bool) -> tuple[list[str], list[str]]:
        """The names under a prefix that make this rank's container, and those of other ranks.

        DCP stores nothing of an empty dict. A new rank gets a container only if all agree on it.
        """
        checkpoint, names, rank = self.checkpoint, self.under(prefix), self.checkpoint._rank
        savers = {name: it for name in names if (it := checkpoint._savers(name))}
        differing = [it for it in names if checkpoint._rank_entries.get(it, it) is None]
        others = {*differing, *(name for name, it in savers.items() if rank not in it.ranks)}
        own = [name for name in names if name not in others]
        if (own or may_be_empty) and any(rank < it.world_size for it in savers.values()):
            return own, sorted(others)
        if not differing and len({*savers.values()}) < 2:
            return names, []
        self.missing += dict.fromkeys(it.rpartition(MARK)[0] or it for it in sorted(others))
        return own, []

    @functools.cached_property
    def sorted_names(self) -> list[str]:
        return sorted(self.under(""))

    @functools.cached_property
    def versions(self) -> dict[str, Any]:
        return versions_of(_core.versions(self.handle))

    def position(self, name: str) -> tuple[bool, int]:
        tensors = self.checkpoint._tensors
        return (False, tensors[name]) if name in tensors else (True, self.checkpoint._values[name])

    def name_of(self, prefix: str, key: object) -> str:
        return f"{prefix}{key}".replace(self.unstored, "")

    def misfit(self, source: str | Source, array: Any) -> str | None:
        if not isinstance(source, str):
            return misfit(_core.dtype_parse(source.dtype), source.shape, array)
        if (index := self.checkpoint._tensors.get(source)) is None:
            return "it is stored as a value, not as a tensor"
        is_plain = type(array) in self.plain_types and not hasattr(array, "global_shape")
        if is_plain and _core.is_like(self.handle, index, array):
            return None
        return misfit(*_core.tensor_info(self.handle, index)[:2], array)

    def refuse(self, prefix: str, keys: list[str], entries: dict[str, str | Source]) -> None:
        """A module that would drop some of its stored state is not the one that was saved."""
        for key in keys:
            name = source if isinstance(source := entries.get(key), str) else prefix + key
            self.unused[name] = 0
            if name not in self.checkpoint._values or EXTRA_STATE in name.split("."):
                self.left_over.append(name)

    def require_match(self) -> None:
        took_nothing = self.missing and self.unused.keys() >= {*self.under("")}
        can_skip = not (self.is_astray or took_nothing)
        if can_skip and not self.strict:
            return
        faults = [f"{name!r} is missing" for name in self.missing]
        faults += [f"{name!r}: {reason}" for name, reason in self.mismatched.items()]
        faults += [f"{name!r} is stored but has no place here" for name in sorted(self.left_over)]
        if faults:
            kind = KeyError if self.missing and not self.mismatched else ValueError
            advice = likely_prefix(self.missing, [*self.unused], self.left_over)
            skip = ". strict=False skips such entries" if can_skip and not advice else ""
            raise kind(f"{self.checkpoint.path}: {advice}{listed(faults, '; ')}{skip}")

    def value(self, name: str, like: object) -> Any:
        """`like` itself if the value cannot be rebuilt."""
        value = self.checkpoint._value(name, like, self.weights_only)
        self.unused.pop(name, None)
        if not isinstance(value, Opaque):
            return value
        self.mismatched[name] = (
            f"the value {NEEDS_CODE}"
            if value.blob
            else "only a description of the value can be read"
        )
        return like

    def new_array(self, name: str, dtype: int, shape: Dims, like: Any) -> Any:
        """For a stored tensor: of the kind that `like` is, and placed and sharded as it is."""
        if is_sharded(like) and not is_dtensor(like):
            return copy.deepcopy(like)
        if not is_torch(like):
            if not is_array(like):
                return self.allocator.empty(name, dtype, shape)
            native = Allocator("numpy").layout(name, dtype, shape)[0]
            return sys.modules["numpy"].empty_like(like, native, shape=shape)
        device = device_for(like, self.device)
        if is_dtensor(like) or not (like.is_contiguous() or like.shape != shape):
            native = as_torch(name, dtype, shape)[0]
            return sys.modules["torch"].empty_like(like, dtype=native, device=device)
        return self.allocator_on(device).empty(name, dtype, shape)

    @functools.cached_property
    def allocator(self) -> Allocator:
        return Allocator(None, self.device or "cpu")

    @functools.cached_property
    def allocator_on(self) -> Callable[[Any], Allocator]:
        return functools.cache(functools.partial(Allocator, "torch"))


def listed(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - NAMES_IN_MESSAGE} more"] * (len(items) > NAMES_IN_MESSAGE)
    return separator.join(items[:NAMES_IN_MESSAGE] + more)


def likely_prefix(missing: list[str], unused: list[str], left_over: list[str]) -> str:
    """Advice, if the first missing name is stored under another prefix."""
    if not missing:
        return ""
    wanted = missing[0].split(".")
    for count in range(len(wanted)):
        ending = ".".join(wanted[count:])
        if found := [it for it in unused if it == ending or it.endswith("." + ending)]:
            break
    else:
        return ""
    ours, theirs = missing[0].removesuffix(ending), min(found, key=len).removesuffix(ending)
    renamed = {theirs + name.removeprefix(ours) for name in missing if name.startswith(ours)}
    if 2 * len(renamed.intersection(unused)) <= len(missing):
        return ""
    if not ours:
        has_others = not all(name.startswith(theirs) for name in left_over)
        select = f"select={theirs + '*'!r}, " if has_others else ""
        return f"the stored names begin with {theirs!r}, so try {select}strip={theirs!r}: "
    if not theirs:
        return f"the names that begin with {ours!r} here seem to be stored without that prefix: "
    return f"the names that begin with {ours!r} here seem to be stored with {theirs!r} instead: "
