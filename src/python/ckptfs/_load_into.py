"""Filling modules, optimizers and nested state dicts in place."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Unpack

from . import _core
from ._arguments import Options, Path, Progress, as_callback
from ._arrays import Allocator, as_torch, instance_of, is_array, is_dtensor, is_torch
from ._batch import Batch, Report
from ._checkpoint import Checkpoint, misfit, opened
from ._shards import local_tensor
from ._values import Opaque, read_value, rebuilt

NAMES_IN_MESSAGE = 8
COMPILED = "_orig_mod."  # what torch.compile() adds to names
INTEGER = re.compile("0|-?[1-9][0-9]*")


class LoadResult(NamedTuple):
    missing_keys: list[str]  # in the destination but not in the checkpoint
    mismatched_keys: dict[str, str]  # in both, with the reason why one does not fit the other
    unexpected_keys: list[str]  # only in the checkpoint
    report: Report


def is_stateful(value: object) -> bool:
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_state and not isinstance(value, type)


def memory_of(array: Any) -> object:
    """Equal for tied arrays."""
    if not is_torch(array):
        return id(array)
    local = local_tensor(array) if is_dtensor(array) else array
    storage = local.untyped_storage()
    return storage, local.storage_offset(), local.shape, local.stride(), local.dtype


def nest(entries: dict[str, Any]) -> dict[Any, Any]:
    """Undoes the flattening of names whose keys have no dots of their own."""
    nested: dict[str, Any] = {}
    groups: dict[str, dict[str, Any]] = {}
    for name, entry in entries.items():
        key, dot, rest = name.partition(".")
        if dot and key not in entries:
            groups.setdefault(key, {})[rest] = entry
        else:
            nested[name] = entry
    for key, group in groups.items():
        inner = nest(group)
        # An optimizer's state is a dict, though its keys count from 0.
        is_list = is_counted(inner) and not (key == "state" and "param_groups" in groups)
        nested[key] = in_order(inner) if is_list else inner
    return {int(key) if INTEGER.fullmatch(key) else key: it for key, it in nested.items()}


def is_counted(items: dict[Any, Any]) -> bool:
    return items.keys() == set(range(len(items)))


def in_order(items: dict[Any, Any]) -> list[Any]:
    return [items[i] for i in range(len(items))]


class Matcher:
    """Pairs a destination's entries with a checkpoint's, changing nothing.

    The checkpoint decides what is a leaf, since formats flatten containers differently.
    """

    def __init__(self, checkpoint: Checkpoint, weights_only: bool) -> None:
        self.checkpoint, self.weights_only = checkpoint, weights_only
        self.names: list[str] = []
        self.arrays: list[Any] = []
        self.unused = checkpoint._tensors.copy()  # the tensors that plan() has found no place for
        self.used_values: set[str] = set()
        self.modules: list[tuple[Any, dict[str, Any]]] = []  # each with its state dict
        self.objects: tuple[str, ...] = ()  # the prefixes of all that have a state dict
        self.in_object = False
        self.missing: list[str] = []
        self.mismatched: dict[str, str] = {}
        self.updates: list[Callable[[], object]] = []  # to make once the arrays are filled
        self.unstored = "" if COMPILED in "".join(checkpoint) else COMPILED

    def visit(self, name: str, prefix: str, node: Any) -> Any:
        """Returns what is to take the node's place, which is the node if it can be filled."""
        checkpoint = self.checkpoint
        is_value = bool(prefix) and name in checkpoint._values
        if is_value and is_torch(node):
            self.mismatched[name] = "it is stored as a value, not as a tensor"
        elif not is_value and is_array(node):
            self.names.append(name)
            self.arrays.append(node)
        elif is_stateful(node):
            self.visit_stateful(name, prefix, node)
        elif is_value:
            return self.visit_value(name, node)
        elif prefix and name in checkpoint:
            return self.visit(name, prefix, self.new_array(name))
        elif prefix and isinstance(node, dict | list) and not node:
            self.visit_empty(prefix, node)
        elif isinstance(node, Mapping):
            self.visit_mapping(prefix, node)
        elif isinstance(node, list | tuple):
            return self.visit_sequence(name, prefix, node)
        else:
            self.missing.append(name)
        return node

    def visit_empty(self, prefix: str, node: Any) -> None:
        stored = self.lacking(prefix, {})
        self.visit_items(prefix, stored, stored.items())
        if isinstance(node, dict):
            self.updates.append(functools.partial(node.update, stored))
        elif is_counted(stored):
            self.updates.append(lambda: node.extend(in_order(stored)))
        else:
            self.mismatched[prefix[:-1]] = "a dict is stored, not a list"

    def visit_sequence(self, name: str, prefix: str, node: Any) -> Any:
        beyond = f"{prefix}{len(node)}"
        if (
            beyond in self.checkpoint
            or beyond in self.checkpoint._values
            or self.under(beyond + ".")
        ):
            self.mismatched[name] = f"more than {len(node)} items are stored"
        if isinstance(node, list):
            self.visit_items(prefix, node, enumerate(node))
            return node
        items = [self.visit(f"{prefix}{i}", f"{prefix}{i}.", it) for i, it in enumerate(node)]
        return rebuilt(node, items) if any(map(operator.is_not, items, node)) else node

    def visit_items(self, prefix: str, node: Any, items: Iterable[tuple[object, Any]]) -> None:
        for key, item in items:
            name = f"{prefix}{key}".replace(self.unstored, "")
            new = self.visit(name, name + ".", item)
            if new is not item:
                self.updates.append(functools.partial(operator.setitem, node, key, new))

    def visit_mapping(self, prefix: str, node: Any, optimizer: Any = None) -> None:
        if isinstance(node.get("state"), dict) and isinstance(node.get("param_groups"), list):
            completed = self.complete_optimizer(prefix, node, optimizer)
            # State that is still empty belongs to no parameter here.
            stored = prefix + "state" in self.checkpoint._values
            items = [item for item in completed.items() if stored or item != ("state", {})]
            self.visit_items(prefix, completed, items)
            self.updates.append(functools.partial(node.update, completed))
        else:
            self.visit_items(prefix, node, node.items())
            if self.in_object and (added := self.lacking(prefix, node, tensors=False)):
                self.visit_items(prefix, added, added.items())
                self.updates.append(functools.partial(node.update, added))

    def visit_value(self, name: str, like: object) -> Any:
        value = read_value(self.checkpoint, name, like, self.weights_only)
        self.used_values.add(name)
        if isinstance(value, Opaque):
            self.mismatched[name] = (
                "the value is not plain data; if you trust it, weights_only=False unpickles it"
                if value.blob
                else "only a description of the value can be read"
            )
        elif isinstance(like, dict) and type(value) is dict and not value:
            self.updates.append(like.clear)  # which keeps its class
            return like
        return like if name in self.mismatched else value

    def visit_stateful(self, name: str, prefix: str, node: Any) -> None:
        self.objects += (prefix,)
        outer, self.in_object = self.in_object, True
        if instance_of(node, "torch.nn", "Module"):
            state = node.state_dict(keep_vars=True)
            self.visit_items(prefix, state, state.items())
            self.modules.append((node, state))
        else:
            state = node.state_dict()
            if instance_of(node, "torch.optim", "Optimizer") and isinstance(state, Mapping):
                self.visit_mapping(prefix, state, node)
            else:
                state = self.visit(name, prefix, state)
            self.updates.append(functools.partial(node.load_state_dict, state))
        self.in_object = outer

    def complete_optimizer(self, prefix: str, state: Any, optimizer: Any) -> dict[str, Any]:
        """An optimizer has no state before its first step, so add what the checkpoint has."""
        groups, slots, unlisted = [], {}, dict(state["state"])
        for g, group in enumerate(state["param_groups"]):
            at = f"{prefix}param_groups.{g}."
            groups.append({**group, **self.lacking(at, group)})
            ids = stored_ids = group.get("params", [])
            if at + "params" in self.checkpoint.value_names:
                stored_ids = self.checkpoint.value(at + "params")
            if len(stored_ids) != len(ids):
                self.mismatched[at + "params"] = f"{len(stored_ids)} are stored, not {len(ids)}"
                continue
            # Parameters are matched by position, unless both sides name them.
            named = all(isinstance(it, str) for it in (*ids, *stored_ids))
            params = optimizer.param_groups[g]["params"] if optimizer else [None] * len(ids)
            for own, stored, param in zip(ids, ids if named else stored_ids, params, strict=True):
                slot = unlisted.pop(own, {})
                if slot := {**slot, **self.lacking(f"{prefix}state.{stored}.", slot, param)}:
                    slots[stored] = slot
        return {**state, "state": unlisted | slots, "param_groups": groups}

    def lacking(
        self, prefix: str, node: Mapping[Any, Any], param: Any = None, tensors: bool = True
    ) -> dict[Any, Any]:
        """A place for each stored entry under `prefix` that belongs to no key of the node."""
        own, added = {f"{key}".replace(self.unstored, "") for key in node}, {}
        for name in self.under(prefix):
            rest, is_tensor = name.removeprefix(prefix), name in self.checkpoint
            keys = itertools.accumulate(rest.split("."), "{}.{}".format)
            if (tensors or not is_tensor) and own.isdisjoint(keys):
                like = None if rest == "step" else param
                added[rest] = self.new_array(name, like) if is_tensor else None
        return nest(added)

    def under(self, prefix: str) -> list[str]:
        names, end = self.sorted_names, prefix[:-1] + "/"  # the character after a dot
        stop = bisect.bisect_left(names, end) if prefix else None
        return names[bisect.bisect_left(names, prefix) : stop]

    @functools.cached_property
    def sorted_names(self) -> list[str]:
        return sorted([*self.checkpoint, *self.checkpoint.value_names])

    def new_array(self, name: str, like: Any = None) -> Any:
        """An array for a stored tensor, placed and sharded as `like` is if it has that shape."""
        index = self.checkpoint._tensors[name]
        dtype, shape, _, _ = _core.tensor_info(self.checkpoint._handle, index)
        if like is not None and like.shape == shape:
            return sys.modules["torch"].empty_like(like, dtype=as_torch(name, dtype, shape)[0])
        return Allocator(None).empty(name, dtype, shape)

    def plan(self, batch: Batch) -> None:
        """As in load_state_dict(), the last of several names for one array wins."""
        checkpoint = self.checkpoint
        handle, indexes = checkpoint._handle, checkpoint._tensors
        absent = []
        for name, array in zip(reversed(self.names), reversed(self.arrays), strict=True):
            index = indexes.get(name)
            if index is None:
                absent.append((name, array))
                continue
            self.unused.pop(name, None)
            dtype, shape, _, _ = _core.tensor_info(handle, index)
            if reason := misfit(dtype, shape, array):
                self.mismatched[name] = reason
            elif is_dtensor(array):
                checkpoint[name]._add_to(batch, array)
            else:
                batch.add(index, None, None, array)
        if absent:
            # Savers often keep one name of a tied weight.
            pairs = zip(self.names, self.arrays, strict=True)
            filled = {memory_of(array) for name, array in pairs if name in indexes}
            self.missing += [name for name, it in reversed(absent) if memory_of(it) not in filled]

    def require_match(self) -> None:
        faults = [f"{name!r} is missing" for name in self.missing]
        faults += [f"{name!r}: {reason}" for name, reason in self.mismatched.items()]
        faults += self.left_over()
        if len(faults) > NAMES_IN_MESSAGE:
            faults[NAMES_IN_MESSAGE:] = [f"and {len(faults) - NAMES_IN_MESSAGE} more"]
        if faults:
            kind = KeyError if self.missing and not self.mismatched else ValueError
            raise kind(f"{self.checkpoint.path}: {'; '.join(faults)}")

    def left_over(self) -> list[str]:
        """A module that would drop some of its stored tensors is not the one that was saved."""
        owned = sorted(name for name in self.unused if name.startswith(self.objects))
        return [f"{name!r} is stored but has no place here" for name in owned]

    def unexpected(self) -> list[str]:
        values = (name for name in self.checkpoint._values if name not in self.used_values)
        return [*self.unused, *values]


def is_own_state(parts: list[Any], state: dict[str, Any]) -> bool:
    """False if hooks made copies or added values, which only load_state_dict() can put back."""
    own = {id(it) for part in parts for it in part._parameters.values()}
    own.update(id(it) for part in parts for it in part._buffers.values())
    return own.issuperset(map(id, state.values()))


def post_hooks(parts: list[Any]) -> list[Callable[[], object]]:
    """What load_state_dict() would call last, such as to refresh a cache. Children come first."""
    keys = sys.modules["torch.nn.modules.module"]._IncompatibleKeys
    return [
        functools.partial(hook, part, keys([], []))
        for part in reversed(parts)
        for hook in part._load_state_dict_post_hooks.values()
    ]


def load_into(
    target: Any,
    source: Path | Checkpoint,
    *,
    strict: bool = True,
    weights_only: bool = True,
    progress: Progress = None,
    **options: Unpack[Options],
) -> LoadResult:
    """Fills a module, an optimizer, or a nested dict of those, of arrays and of values, in place.

    An entry that the checkpoint lacks is a KeyError and one that does not fit is a ValueError,
    as is a stored tensor for which its module has no place. They are raised before anything is
    written. With strict=False such entries are skipped and listed in the result.
    """
    if not isinstance(target, Mapping | list) and not is_stateful(target):
        raise TypeError(f"cannot load into a {type(target).__name__}: give a module or a dict")
    with opened(source, options) as checkpoint, Batch(checkpoint._handle) as batch:
        matcher = Matcher(checkpoint, weights_only)
        matcher.visit("", "", target)
        matcher.plan(batch)
        if strict:
            matcher.require_match()
        batch.start()
        unexpected = matcher.unexpected()
        for module, state in matcher.modules:
            if is_own_state(parts := [*module.modules()], state):
                matcher.updates += post_hooks(parts)
            else:
                matcher.updates += [functools.partial(module.load_state_dict, state, strict=False)]
        report = batch.run(as_callback(progress))
    for update in matcher.updates:
        update()
    return LoadResult(matcher.missing, matcher.mismatched, unexpected, report)
