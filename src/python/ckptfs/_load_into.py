"""Filling modules, optimizers and nested state dicts in place."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Unpack

from . import _modules
from ._arguments import Options, Path, Progress, as_callback
from ._arrays import instance_of, is_array, is_stateful, is_torch, memory_of
from ._builder import Builder, arrays_in, is_optimizer_state
from ._checkpoint import Checkpoint, opened
from ._custom import CustomLoad
from ._marks import MarkedBatch, Marks
from ._modules import is_lazy
from ._report import Report
from ._shards import is_sharded
from ._stored import Stored, device_for, listed
from ._values import rebuilt
from ._writes import Fill, Source, Writes


class Outcome(NamedTuple):
    missing_keys: list[str]  # in the destination but not in the checkpoint
    mismatched_keys: dict[str, str]  # in both, with the reason why one does not fit the other
    unexpected_keys: list[str]  # only in the checkpoint
    report: Report


class LoadResult(Outcome):
    """What load_into() did. Give it as `since` to load a later step."""

    _marks: Marks


class Loader:
    """Pairs a destination's entries with a checkpoint's, and only then changes the destination.

    The checkpoint decides what is a leaf, since formats flatten containers differently.
    """

    def __init__(self, stored: Stored, undo: contextlib.ExitStack) -> None:
        self.stored, self.checkpoint = stored, stored.checkpoint
        self.undo = undo
        self.fresh: list[Fill] = []  # of new arrays, which can be filled at any time
        self.fills: list[Fill] = []  # those that follow the other steps so far
        self.steps: list[list[Fill] | CustomLoad | Callable[[], object]] = [self.fills]
        self.updates: list[Callable[[], object]] = []  # of dicts and lists, which come last
        self.absent: list[tuple[str, Any]] = []  # arrays whose names are not stored

    def then(self, step: CustomLoad | Callable[[], object]) -> None:
        self.fills = []
        self.steps += step, self.fills

    def visit(self, name: str, prefix: str, node: Any) -> Any:
        """Returns what is to take the node's place, which is the node if it can be filled."""
        stored = self.stored
        is_value = bool(prefix) and name in self.checkpoint._values and stored.is_leaf(name)
        if is_torch(node) or (not is_value and is_array(node)):
            self.visit_array(name, node)
        elif instance_of(node, "torch.nn", "Module"):
            self.visit_module(prefix, node)
        elif is_stateful(node):
            self.visit_object(prefix, node)
        elif is_value:
            return self.visit_value(name, node)
        elif is_sharded(node):
            stored.mismatched[name] = "a shard must be a tensor, as for dcp.load"
        elif prefix and name in self.checkpoint:
            return self.build(prefix, None)
        elif prefix and isinstance(node, dict | list) and not node:
            self.visit_empty(prefix, node)
        elif is_optimizer_state(node):
            made = self.build(prefix, node, {id(it) for it in arrays_in(node)})
            self.updates.append(functools.partial(node.update, made))
        elif isinstance(node, Mapping):
            self.visit_items(prefix, node, node.items())
        elif isinstance(node, list | tuple):
            return self.visit_sequence(name, prefix, node)
        else:
            stored.missing.append(name)
        return node

    def visit_array(self, name: str, array: Any) -> None:
        stored = self.stored
        if stored.unused.pop(name, None) is None and not stored.has(name):
            self.absent.append((name, array))
        elif reason := stored.misfit(name, array):
            stored.mismatched[name] = reason
        else:
            self.fills.append((name, array))

    def visit_value(self, name: str, like: object) -> Any:
        value = self.stored.value(name, like)
        if isinstance(like, dict) and type(value) is dict and not value and value is not like:
            self.updates.append(like.clear)  # which keeps its class
            return like
        return value

    def visit_empty(self, prefix: str, node: Any) -> None:
        made = self.build(prefix, node)
        if isinstance(node, dict):
            items = made.items() if isinstance(made, dict) else enumerate(made)
            self.updates += [functools.partial(operator.setitem, node, *it) for it in items]
        elif isinstance(made, dict):
            self.stored.mismatched[prefix[:-1]] = "a dict is stored, not a list"
        else:
            self.updates.append(functools.partial(node.extend, made))

    def visit_sequence(self, name: str, prefix: str, node: Any) -> Any:
        beyond = f"{prefix}{len(node)}"
        if self.stored.has(beyond) or self.stored.under(beyond + "."):
            self.stored.mismatched[name] = f"more than {len(node)} items are stored"
        if isinstance(node, list):
            self.visit_items(prefix, node, enumerate(node))
            return node
        items = [self.visit(f"{prefix}{i}", f"{prefix}{i}.", it) for i, it in enumerate(node)]
        return rebuilt(node, items) if any(map(operator.is_not, items, node)) else node

    def visit_items(self, prefix: str, node: Any, items: Iterable[tuple[object, Any]]) -> None:
        unstored, plain = self.stored.unstored, self.stored.plain_types
        for key, item in items:
            name = f"{prefix}{key}".replace(unstored, "")
            if type(item) in plain:
                self.visit_array(name, item)
            elif (new := self.visit(name, name + ".", item)) is not item:
                self.updates.append(functools.partial(operator.setitem, node, key, new))

    def build(
        self, prefix: str, like: Any, reusable: Iterable[int] = (), optimizer: Any = None
    ) -> Any:
        builder = Builder(self.stored, lambda name, node: self.visit(name, name + ".", node))
        builder.reusable.update(reusable)
        if optimizer:
            builder.arrange(prefix, like, optimizer)
        made = builder.build(prefix, like, required=True)
        self.fresh += builder.fills
        self.fills += builder.refills
        return made

    def visit_object(self, prefix: str, node: Any) -> None:
        """It gets new tensors, since its present ones may be another's too."""
        state, stored = node.state_dict(), self.stored
        faults = len(stored.missing) + len(stored.mismatched)
        if instance_of(node, "torch.optim", "Optimizer") and is_optimizer_state(state):
            state = self.build(prefix, state, unshared(node, state), node)
            is_whole = faults == len(stored.missing) + len(stored.mismatched)
            groups = [len(it["params"]) for it in node.param_groups]
            if not is_whole and groups != [len(it["params"]) for it in state["param_groups"]]:
                return
        else:
            state = self.build(prefix, state)
        self.then(functools.partial(node.load_state_dict, state))

    def visit_module(self, prefix: str, module: Any) -> None:
        stored, (state, is_plain) = self.stored, _modules.state_of(module)
        names = stored.under(prefix)
        entries = stored_entries(self.checkpoint, prefix, names, module, state)
        for name in names:
            stored.unused.pop(name, None)
        if stored.unstored and stored.unstored in "".join(state):
            keys = {key.replace(stored.unstored, ""): key for key in state}
            entries = {keys.get(key, key): source for key, source in entries.items()}
        absent = [] if state.keys() <= entries.keys() else self.share_ties(state, entries)
        if any(it.is_meta for it in state.values() if is_torch(it)):
            self.materialise(prefix, module, state, entries)
        # With an entry absent, even BatchNorm has a say.
        if is_plain and not (absent and _modules.loading_code(module)):
            self.visit_plain(prefix, state, entries, absent)
        else:
            self.then(custom := CustomLoad(stored, prefix, module, state, entries))
            self.fresh += custom.fills

    def share_ties(self, state: dict[str, Any], entries: dict[str, str | Source]) -> list[str]:
        """Savers often keep one name of a tied weight. Returns the keys that stay absent."""
        memory = {k: memory_of(it) for k, it in state.items() if is_torch(it) and not is_lazy(it)}
        sources = {memory[key]: entries[key] for key in memory if key in entries}
        entries |= {
            k: sources[it] for k, it in memory.items() if k not in entries and it in sources
        }
        return [key for key in state if key not in entries]

    def materialise(
        self, prefix: str, module: Any, state: dict[str, Any], entries: dict[str, str | Source]
    ) -> None:
        tensors = ((k, it) for k, it in state.items() if is_torch(it) and not is_lazy(it))
        filled = [
            it for k, it in tensors if k in entries and not self.stored.misfit(entries[k], it)
        ]
        if unset := [repr(prefix + name) for name in _modules.unset_tensors(module, filled)]:
            raise ValueError(
                f"{self.checkpoint.path}: nothing stored would set {listed(unset, ', ')}, on the "
                "meta device: make these on a real device"
            )
        _modules.materialise(module, lambda it: device_for(it, self.stored.device), self.undo)

    def visit_plain(
        self,
        prefix: str,
        state: dict[str, Any],
        entries: dict[str, str | Source],
        absent: list[str],
    ) -> None:
        fills = self.fills
        for key, tensor in state.items():
            if (source := entries.get(key)) is None:
                self.absent.append((self.stored.name_of(prefix, key), tensor))
            elif reason := self.stored.misfit(source, tensor):
                self.stored.mismatched[self.stored.name_of(prefix, key)] = reason
            else:
                fills.append((source, tensor))
        if len(entries) > len(state) - len(absent):
            self.stored.refuse(prefix, [key for key in entries if key not in state], entries)
            self.stored.is_astray |= len(absent) == len(state) > 0

    def find_missing(self) -> None:
        if self.absent:
            arrays = (it for step in self.steps if isinstance(step, list) for _, it in step)
            filled = set(map(memory_of, arrays))
            self.stored.missing += [name for name, it in self.absent if memory_of(it) not in filled]

    def write(self, writes: Writes, follows: bool) -> None:
        custom = [it for it in self.steps if isinstance(it, CustomLoad)]
        if not custom:  # one plan is faster than two
            self.steps[0][:0], self.fresh = self.fresh, []  # type: ignore[index]
        steps, is_risky = [it for it in self.steps if it != []], any(it.may_fail for it in custom)
        if is_risky:  # what an object does with its state cannot be undone
            steps.sort(key=callable)
        batches = {id(it): writes.plan(it) for it in steps if isinstance(it, list)}
        for batch in batches.values():
            batch.check(alone=len(steps) == 1)
        for it in custom:  # its copies are not all checked together with the first write
            if follows and (it.exposure.awaited or len(steps) > 1):
                with writes.plan(it.expected) as batch:
                    batch.check(alone=False)
        if self.fresh:
            writes.run(writes.plan(self.fresh))

        at_risk: list[Any] = []
        if is_risky:
            at_risk += [it for step in steps if isinstance(step, list) for _, it in step]
            for module in (it.module for it in custom):
                at_risk += [it for _, it in _modules.tensors_of(module)]
                _modules.back_up_attributes(module, self.undo)
        before_writing = functools.cache(lambda: _modules.back_up_values(at_risk, self.undo))
        for step in steps:
            if isinstance(step, list):
                writes.pending.append(batches[id(step)])
            elif isinstance(step, CustomLoad):
                step.load(writes, before_writing)
            else:
                writes.flush()
                step()
        writes.flush()
        for update in self.updates:
            update()


def stored_entries(
    checkpoint: Checkpoint, prefix: str, names: list[str], module: Any, state: dict[str, Any]
) -> dict[str, str | Source]:
    """The dict that load_state_dict() is to get, with a stored name or a source for each key.

    `names` are those under the prefix, and `state` is the module's own. A name that is left out
    is ignored, and what this kind of checkpoint never holds is taken out of `state`.
    """
    start = len(prefix)
    entries = {name[start:]: name for name in names}
    model = getattr(module, "_orig_mod", module)
    has_rules = "transformers.core_model_loading" in sys.modules  # since transformers 5
    if has_rules and hasattr(model, "save_pretrained"):
        from ._saved_pretrained import saved_entries

        return saved_entries(checkpoint, entries, model, state) or {**entries}
    return {**entries}


def unshared(optimizer: Any, state: dict[str, Any]) -> list[int]:
    """The ids of the tensors in an optimizer's state whose memory nothing else in it uses."""
    tensors = [it for it in arrays_in(state["state"]) if is_torch(it) and not it.is_meta]
    params = [it for group in optimizer.param_groups for it in group["params"]]
    storages = [memory_of(it)[0] for it in tensors + params]
    users = collections.Counter(storages)
    return [id(it) for it, storage in zip(tensors, storages, strict=False) if users[storage] == 1]


def load_into(
    target: Any,
    source: Path | Checkpoint,
    *,
    since: LoadResult | None = None,
    strict: bool = True,
    device: Any = None,
    weights_only: bool = True,
    group: Any = None,
    progress: Progress = None,
    **options: Unpack[Options],
) -> LoadResult:
    """Loads a module, an optimizer, or a nested dict of those, of arrays and of values, in place.

    Each object ends as its load_state_dict() would leave it. A module on the meta device gets
    memory on `device`.

    An entry that the checkpoint lacks is a KeyError and one that does not fit is a ValueError,
    as is a stored tensor for which its module has no place. They leave the target as it was.
    With strict=False such entries are skipped and listed in the result, unless nothing matches.

    With the result of an earlier call as `since`, a tensor that still holds what that call left
    gets only the changes of the deltas in between. Nothing is written until all has been checked.

    Every rank of a torch.distributed `group` makes the call. What several of them want is read by
    one and sent to the others, and a failure on any rank raises on all.
    """
    with contextlib.ExitStack() as stack:
        team = None
        if group is not None:
            from ._group import Team

            team = stack.enter_context(Team(group))
        if not isinstance(target, Mapping | list) and not is_stateful(target):
            raise TypeError(f"cannot load into a {type(target).__name__}: give a module or a dict")
        if since is not None and not isinstance(since, LoadResult):
            raise TypeError(f"since: give what load_into() returned, not a {type(since).__name__}")
        marks, follows = getattr(since, "_marks", None) or Marks(), since is not None
        new_batch: Any = functools.partial(MarkedBatch, marks=marks, follows=follows)
        checkpoint = stack.enter_context(opened(source, options, defer_base=follows))
        undo = stack.enter_context(contextlib.ExitStack())
        stored = Stored(checkpoint, strict, weights_only, device)
        loader = Loader(stored, undo)
        loader.visit("", "", target)
        loader.find_missing()
        stored.require_match()
        if team:
            team.begin(checkpoint)
            new_batch = new_batch if follows else team.batch
        with Writes(checkpoint, as_callback(progress), new_batch) as writes:
            loader.write(writes, follows)
        if team:
            team.end()
        undo.pop_all()
    result = LoadResult(stored.missing, stored.mismatched, [*stored.unused], writes.tally.report)
    result._marks = marks
    return result
