"""Loading a module that has hooks, overrides or extra state, through its load_state_dict()."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _core
from ._arrays import is_dtensor, is_torch
from ._builder import Builder
from ._modules import EXTRA_STATE, Exposure, is_lazy, paths_to
from ._shards import is_sharded
from ._stored import Stored, on_cpu
from ._writes import Fill, Source, Writes

if TYPE_CHECKING:
    from ._replay import Replay


class CustomLoad:
    """The state dict that a module is to get. `fills` must have run before load()."""

    def __init__(
        self,
        stored: Stored,
        prefix: str,
        module: Any,
        state: dict[str, Any],
        entries: dict[str, str | Source],
    ) -> None:
        self.stored, self.prefix, self.module = stored, prefix, module
        self.state, self.entries, self.exposure = state, entries, Exposure(module)
        self.builder = Builder(stored)
        self.fills = self.builder.fills
        self.ready: dict[str, Any] = {}  # the items that are read beforehand
        self.unread: dict[str, Source] = {}
        self.expected: list[Fill] = []  # where those will go, unless its code does otherwise
        self.members: dict[str, list[str]] = collections.defaultdict(list)  # of stored containers
        doubts = [key for key, source in entries.items() if not self.add(key, source)]
        absent = [key for key in state if key not in self.ready and key not in self.unread]
        # It fails, unless its code mends the difference between its entries and the stored ones.
        self.may_fail = bool(doubts or absent) and (stored.strict or len(absent) == len(state))
        self.versions = self.stored_versions(absent)

    def add(self, key: str, source: str | Source) -> bool:
        """Whether the module has a place that the entry fits."""
        stored, state = self.stored, self.state
        # Extra state may be a container, which is stored as several entries.
        above = () if key in state else paths_to(key)
        whole = next((it for it in above if is_extra_state(it) or self.is_container(it)), key)
        if whole not in state and self.exposure.shows(key) and isinstance(source, str):
            whole = self.stored_container(key, source) or whole
        like = state.get(whole)
        if whole != key or is_extra_state(key) or source in stored.checkpoint._values:
            if whole not in self.ready:
                name = source if whole == key else stored.name_of(self.prefix, whole)
                self.ready[whole] = self.builder.build(f"{name}.", like)
            return whole in state and (is_extra_state(whole) or not is_torch(like))
        fits = is_torch(like) and not is_lazy(like) and not stored.misfit(source, like)
        lazy = stored.checkpoint[source] if isinstance(source, str) else source
        is_shard = fits and is_sharded(like)
        model = like if is_shard else on_cpu()
        if not self.exposure.shows(key) and (is_dtensor(like) or not is_shard):
            self.unread[key] = lazy
            if like is not None and fits and not like.is_meta:
                self.expected.append((source, like))
        elif isinstance(source, str):
            self.ready[key] = self.builder.leaf(source, model)
        else:
            dtype = _core.dtype_parse(lazy.dtype)
            self.ready[key] = stored.new_array(key, dtype, lazy.shape, model)
            self.fills.append((source, self.ready[key]))
        return fits

    def is_container(self, key: str) -> bool:
        return key in self.state and not is_torch(self.state[key])

    def stored_container(self, key: str, name: str) -> str | None:
        """The key of a dict or list that was saved beside a module's entries, for its hooks."""
        start = len(name) - len(key)
        if name[start:] != key:
            return None
        keys = (name[start : at - 1] for at in self.builder.recorded(name, start) if at > start)
        if whole := next((it for it in keys if it not in self.parts), None):
            self.members[whole].append(key)
        return whole

    @functools.cached_property
    def parts(self) -> set[str]:
        return {self.stored.name_of("", path) for key in self.state for path in paths_to(key)}

    def stored_versions(self, absent: list[str]) -> Any:
        """A state dict's `_metadata`, by which a module tells an older layout from its own.

        Where none is stored, a module that finds all of its entries is taken to be up to date.
        """
        older, versions = {key.rpartition(".")[0] for key in absent}, {}
        for name, own in getattr(self.state, "_metadata", {}).items():
            saved = self.stored.versions.get(self.stored.name_of(self.prefix, name and f"{name}."))
            if isinstance(saved, dict) or name not in older:
                versions[name] = saved if isinstance(saved, dict) else own
        return versions

    def state_dict(self, replay: Replay) -> Any:
        from ._replay import Versions

        state: Any = collections.OrderedDict(self.ready)
        state |= {key: replay.stand_in(key, source) for key, source in self.unread.items()}
        for key in self.state:  # so that hooks see the order in which it was saved
            if key in state:
                state.move_to_end(key)
        state._metadata = Versions(self.versions, replay) if self.unread else self.versions
        return state

    def load(self, writes: Writes, before_writing: Callable[[], None]) -> None:
        from ._replay import Replay

        stored, replay = self.stored, Replay(writes, before_writing, self.exposure.awaited)
        verdict = replay.load(self.module, lambda: self.state_dict(replay), stored.strict)
        if verdict.missing:  # an adapter's base weights, say, are not asked for
            spared = self.module.state_dict(keep_vars=True).keys() - self.state.keys()
            verdict.missing[:] = [key for key in verdict.missing if key not in spared]
        stored.missing += [stored.name_of(self.prefix, key) for key in verdict.missing]
        for key, reason in verdict.mismatched.items():
            stored.mismatched[stored.name_of(self.prefix, key)] = reason
        verdict.unexpected[:] = [k for it in verdict.unexpected for k in self.members.get(it, [it])]
        stored.refuse(self.prefix, verdict.unexpected, self.entries)
        if verdict.missing and verdict.unexpected:
            stored.is_astray |= self.entries.keys() <= {*verdict.unexpected}
        stored.require_match()


def is_extra_state(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE
