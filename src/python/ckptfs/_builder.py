"""Rebuilding what was stored under a name, as torch.load would give it."""

from __future__ import annotations

import collections
import copy
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from . import _core
from ._arrays import Allocator, dtype_code, is_array, is_stateful, is_torch, loaded_plain_types
from ._checkpoint import misfit
from ._keys import INTEGER, NUMPY, PARAMETER, WITH_GRAD, Step, converter, filled, guise_of, nest
from ._shards import is_sharded
from ._stored import NEEDS_CODE, Stored, on_cpu
from ._values import Opaque, rebuilt
from ._writes import Fill


class Slot(dict[Any, Any]):
    """An optimizer's state for one parameter, which is None if it is not known."""

    def __init__(self, state: Mapping[Any, Any], param: Any) -> None:
        super().__init__(state)
        self.param = param

    def place(self, key: str) -> Any:
        return self[key] if key in self else Beside(None if key == "step" else self.param)


class Beside(NamedTuple):
    """In place of a tensor that an optimizer does not have yet."""

    param: Any


PLAIN = dict, list, collections.OrderedDict, Slot, Beside


def is_optimizer_state(node: Any) -> bool:
    return (
        isinstance(node, Mapping)
        and isinstance(node.get("state"), dict)
        and isinstance(node.get("param_groups"), list)
    )


def arrays_in(node: Any) -> Iterator[Any]:
    if is_array(node):
        yield node
    elif isinstance(node, Mapping | list | tuple):
        for item in node.values() if isinstance(node, Mapping) else node:
            yield from arrays_in(item)


class Builder:
    """Makes new containers and arrays, and lists the fills that the arrays need.

    The destination's present state, `like`, tells where tensors belong. Where the checkpoint does
    not record its keys, it tells those too, and the rest of a name is split at each dot.
    """

    def __init__(self, stored: Stored, visit: Callable[[str, Any], object] | None = None) -> None:
        self.stored, self.checkpoint = stored, stored.checkpoint
        self.visit = visit  # loads an object that has a state dict and is part of another's
        self.fills: list[Fill] = []
        self.reusable: set[int] = set()  # the ids of the arrays that may be filled in place
        self.refills: list[Fill] = []  # of those
        self.exact = True  # whether the keys were all recorded with their types
        self.made: dict[object, Any] = {}  # so that tied tensors stay tied
        self.keys: dict[int, tuple[Any, dict[str, Any]]] = {}  # each container's, by their text
        self.slots: dict[str, tuple[Any, Slot]] = {}  # by name, if an optimizer is being built
        self.visited: set[int] = set()
        self.optimizers: dict[int, Any] = {}  # each one's state, arranged as the stored one is

    def build(self, prefix: str, like: Any, required: bool = False) -> Any:
        """With `required`, a key or a deeper tensor of `like` that is not stored is missing."""
        stored, entries, tensors = self.stored, [], 0
        if prefix and stored.is_leaf(prefix[:-1]):
            leaf = self.leaf(prefix[:-1], like)
            return self.reconcile(prefix, like, leaf, True) if required else leaf
        slots: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
        names, others = stored.share_of(prefix, may_be_empty=required)
        for name in others:
            steps, place = self.locate(name, len(prefix), like)
            # To drop what the destination names would hide that the ranks have changed roles.
            is_held = place is not None and not isinstance(place, Beside | Mapping | list)
            if is_held and isinstance(steps[-1].container, dict):
                stored.missing.append(name)
        for name in sorted(names, key=stored.position):
            # Nearly all of an optimizer is of this form, and locate() would take most of the time.
            above, _, key = name.rpartition(".")
            if above in self.slots and key.isidentifier():
                number, slot = self.slots[above]
                slots[number][key] = self.leaf(name, slot.place(key))
                continue
            steps, place = self.locate(name, len(prefix), like)
            if not is_stateful(place) or not self.visit:
                entries.append((steps, self.leaf(name, place)))
            elif id(place) not in self.visited:
                self.visited.add(id(place))
                self.visit(prefix + ".".join(step.text for step in steps), place)
                entries.append((steps, place))
            if name in self.checkpoint._tensors:
                tensors = len(entries)
        self.exact &= bool(entries)
        made: Any = nest(entries, tensors) if entries or not isinstance(like, list) else []
        for number, items in slots.items():
            made.setdefault("state", {}).setdefault(number, {}).update(items)
        return self.reconcile(prefix, like, made, required, top=True)

    def recorded(self, name: str, offset: int) -> dict[int, Step]:
        """The steps from an offset into the name on, by their offsets."""
        steps, at = {}, 0
        for step in self.checkpoint._steps(name, self.stored.weights_only) or ():
            steps[at] = step
            at += len(step.text) + 1
        if steps and (offset not in steps or self.checkpoint.format == "safetensors"):
            return {-1: Step("", "", {})}  # there was no container here
        return steps

    def locate(self, name: str, offset: int, like: Any) -> tuple[list[Step], Any]:
        """The name's steps, and what the destination has at their end."""
        recorded = self.recorded(name, offset)
        steps: list[Step] = []
        while offset <= len(name) and not (steps and self.visit and is_stateful(like)):
            like = self.arranged(name[:offset], like)
            own = self.keys_of(like)
            step = recorded.get(offset) or self.guess(name, offset, like, split=not recorded)
            if not step.typed:
                self.exact = False
                key = int(step.text) if INTEGER.fullmatch(step.text) else step.text
                step = step._replace(key=own.get(step.text, key))
            elif isinstance(step.key, Opaque):
                if step.text not in own:
                    self.stored.mismatched[name] = f"a key {NEEDS_CODE}"
                step = step._replace(key=own.get(step.text, step.text))
            if step.kind and (steps or not isinstance(like, Mapping | list)):
                step = step._replace(convert=self.converter(name, step, like))
            steps.append(step)
            offset += len(step.text) + 1
            if step.text in own:
                like = like[own[step.text]]
            elif isinstance(like, Slot):
                like = like.place(step.text)
            elif not isinstance(like, Beside):
                like = None
        return steps, like

    def converter(self, name: str, step: Step, like: Any) -> Callable[[Any], Any] | None:
        """For a container whose class is not plain data: the destination's own class will do."""
        if type(like) not in PLAIN and (convert := converter(type(like), step.container)):
            return None if isinstance(like, dict) else convert  # reconcile() copies a dict
        if self.stored.weights_only:
            self.stored.mismatched[name] = f"the class of its container {NEEDS_CODE}"
            return None
        made = pickle.loads(step.kind)
        if isinstance(made, dict):
            return lambda items: filled(made, items)
        if not (convert := converter(made, step.container)):
            self.stored.mismatched[name] = "the class of its container cannot be rebuilt"
        return convert

    def guess(self, name: str, offset: int, like: Any, split: bool) -> Step:
        own, text = self.keys_of(like), name[offset:]
        while text not in own and "." in text:
            text = text.rpartition(".")[0]
        is_leaf = self.stored.has(name[:offset] + text)
        if (is_leaf or not split) and (is_leaf or text not in own):
            text = name[offset:]
        # An optimizer's state is a dict, though its keys count from 0.
        is_state = name[:offset].endswith("state.") and self.stored.under(
            name[: offset - len("state.")] + "param_groups."
        )
        container: Any = {} if isinstance(like, Mapping) or is_state else []
        return Step(text, text, container, typed=False)

    def keys_of(self, node: Any) -> dict[str, Any]:
        if not isinstance(node, Mapping | list | tuple):
            return {}
        if id(node) not in self.keys:
            keys = node if isinstance(node, Mapping) else range(len(node))
            unstored = self.stored.unstored
            self.keys[id(node)] = node, {f"{key}".replace(unstored, ""): key for key in keys}
        return self.keys[id(node)][1]

    def arranged(self, prefix: str, node: Any) -> Any:
        is_new = id(node) not in self.optimizers and id(node) not in self.keys
        if is_new and is_optimizer_state(node):
            self.arrange(prefix, node, None)
        return self.optimizers.get(id(node), node)

    def arrange(self, prefix: str, state: Any, optimizer: Any) -> None:
        """Gives an optimizer's state a slot for each parameter, under the key that was stored."""
        slots = {}
        for g, group in enumerate(state["param_groups"]):
            name = f"{prefix}param_groups.{g}.params"
            ids = stored_ids = group.get("params", [])
            if name in self.checkpoint._values:
                stored_ids = self.checkpoint.value(name)
            elif optimizer:
                self.stored.missing.append(name)
            if len(stored_ids) != len(ids):
                self.stored.mismatched[name] = f"{len(stored_ids)} are stored, not {len(ids)}"
                continue
            # Parameters are matched by position, unless both sides name them.
            named = all(isinstance(it, str) for it in (*ids, *stored_ids))
            params = optimizer.param_groups[g]["params"] if optimizer else [None] * len(ids)
            for own, key, param in zip(ids, ids if named else stored_ids, params, strict=True):
                slots[key] = Slot(state["state"].get(own, {}), param)
        if optimizer:
            self.slots = {f"{prefix}state.{key}": (key, slot) for key, slot in slots.items()}
        count = len(state["param_groups"])
        if self.stored.under(f"{prefix}param_groups.{count}."):
            self.stored.mismatched[prefix + "param_groups"] = f"more than {count} are stored"
        self.optimizers[id(state)] = {**state, "state": slots or state["state"]}

    def leaf(self, name: str, like: Any) -> Any:
        stored, index = self.stored, self.checkpoint._tensors.get(name)
        if index is None:
            return stored.value(name, None if isinstance(like, Beside) else like)
        stored.unused.pop(name, None)
        dtype, shape, _, tied_to = _core.tensor_info(self.checkpoint._handle, index)
        if isinstance(like, Beside):
            fits = like.param is not None and like.param.shape == shape
            like = like.param if fits else on_cpu()
        elif id(like) in self.reusable or is_sharded(like):
            if reason := misfit(dtype, shape, like):
                stored.mismatched[name] = reason
                return like
            if id(like) in self.reusable and dtype_code(like.dtype) == dtype:
                self.refills.append((name, like))
                return like
        is_shard, device = is_sharded(like), getattr(like, "device", None)
        guise = "" if is_shard else guise_of(self.checkpoint._nesting(name))
        key = name if is_shard else (tied_to, guise, is_torch(like), device)
        if key not in self.made:
            if guise == NUMPY and not is_array(like):
                self.made[key] = Allocator("numpy").empty(name, dtype, shape)
            else:
                self.made[key] = in_guise(stored.new_array(name, dtype, shape, like), guise)
            self.fills.append((name, self.made[key]))
        return self.made[key]

    def reconcile(
        self, prefix: str, like: Any, made: Any, required: bool, top: bool = False
    ) -> Any:
        """Restores what formats lose of containers, and keeps in place what is missing."""
        like = self.optimizers.get(id(like), like)
        if isinstance(like, list | tuple) and isinstance(made, list | tuple):
            items = [
                self.reconcile(f"{prefix}{i}.", like[i], it, False) if i < len(like) else it
                for i, it in enumerate(made)
            ]
            is_named = hasattr(like, "_make") and len(like) == len(made)
            is_lost = not self.exact and isinstance(like, tuple) and not hasattr(like, "_make")
            return rebuilt(like if is_named or is_lost else made, items)
        if not isinstance(like, Mapping) or not isinstance(made, dict):
            return made
        for key, item in like.items():
            name = self.stored.name_of(prefix, key)
            if key not in made and (stored_key := name.removeprefix(prefix)) in made:
                made[key] = made.pop(stored_key)
            if key in made:
                if isinstance(item, Mapping | list | tuple):
                    made[key] = self.reconcile(name + ".", item, made[key], required)
            elif isinstance(item, Slot):
                continue
            elif is_hollow(item):
                if not self.exact:  # DCP drops these
                    made[key] = type(item)() if item else item
            elif required and (
                top or (isinstance(key, str) and any(map(is_array, arrays_in(item))))
            ):
                self.stored.missing.append(name)
                made[key] = item
        if type(made) is dict and isinstance(like, dict) and type(like) not in (dict, Slot):
            # A Counter, say, which only some formats record.
            plain, made = made, copy.copy(like)
            made.clear()
            filled(made, plain)
        return made


def in_guise(array: Any, guise: str) -> Any:
    """As a Parameter, or needing a gradient, if it was saved so."""
    if not guise or guise == NUMPY or type(array) not in loaded_plain_types():
        return array
    if guise == WITH_GRAD:
        return array.requires_grad_()
    return sys.modules["torch"].nn.Parameter(array, requires_grad=guise == PARAMETER)


def is_hollow(node: Any) -> bool:
    """Whether it is a dict with nothing that would be stored."""
    return isinstance(node, dict) and all(isinstance(it, Slot) for it in node.values())
