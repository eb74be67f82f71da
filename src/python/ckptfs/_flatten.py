"""A nested state as named entries, by the rule that the library has for torch.save files."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping
from typing import Any, TypeAlias

from ._arrays import is_array, is_stateful, is_torch
from ._checkpoint import LazyTensor
from ._keys import spell_class, spell_guise, spell_key, spell_versions
from ._shards import is_sharded

MAX_DEPTH = 100
SCALARS = frozenset((int, float, str, bool, bytes, type(None)))

Entry: TypeAlias = tuple[str, str, Any]  # a name, its nesting, and the content


def check_depth(depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise ValueError(f"the state has a cycle, or nests deeper than {MAX_DEPTH} levels")


def is_plain_or_named_tuple(node: object) -> bool:
    return type(node) is tuple or (isinstance(node, tuple) and hasattr(node, "_make"))


def is_tensor(item: object) -> bool:
    return is_array(item) or isinstance(item, LazyTensor)


def has_entries(node: Any, dicts_count: bool, depth: int) -> bool:
    """Whether it holds a tensor or, if `dicts_count`, is a dict or reaches one through lists."""
    if isinstance(node, Mapping):
        if dicts_count:
            return True
        node = [*node.values()]
    if not isinstance(node, list) and not is_plain_or_named_tuple(node):
        return False
    check_depth(depth)
    dicts_count = dicts_count and isinstance(node, list)
    return any(
        is_tensor(it)
        or is_stateful(it)
        or is_sharded(it)
        or has_entries(it, dicts_count, depth + 1)
        for it in node
        if type(it) not in SCALARS
    )


class Flattener:
    def __init__(self) -> None:
        self.objects: list[Any] = []  # all that were asked for their state dicts
        self.versions: list[str] = []
        self.tensors = 0  # how many there have been

    def state_of(self, item: Any) -> Any:
        if not is_stateful(item):
            return item
        self.objects.append(item)
        return item.state_dict()

    def entries(
        self, node: Any, prefix: str = "", above: str = "", depth: int = 0
    ) -> Iterator[Entry]:
        check_depth(depth)
        self.versions.append(spell_versions(prefix, node))
        above += spell_class(node) if depth else ""
        is_dict, passed = isinstance(node, Mapping), 0
        pairs = node.items() if is_dict else enumerate(node)
        for place, (key, item) in enumerate(pairs):
            if type(key) is str:
                text, step = key, "s"
            elif is_torch(key):  # as in optimizer.state
                text, step = str(place), "k"
            else:
                text, step = str(key), spell_key(node, key)
            nesting = above + step + "+" * text.count(".") if depth else step
            is_leaf = type(item) in SCALARS or is_torch(item)
            state = item if is_leaf else self.state_of(item)
            is_dense, before = type(state) not in SCALARS and is_tensor(state), self.tensors
            if passed and (is_dense or (not is_leaf and has_entries(state, False, depth + 1))):
                nesting += f"#{passed}"
            if is_dense:
                self.tensors += 1
                yield prefix + text, nesting + spell_guise(state), state
            elif not is_leaf and has_entries(state, True, depth + 1) and len(state):
                yield from self.entries(state, f"{prefix}{text}.", nesting, depth + 1)
            else:
                yield prefix + text, nesting, state
            passed = passed + 1 if is_dict and self.tensors == before else 0


def named_entries(state: Any, flattener: Flattener) -> Iterator[Entry]:
    """Every entry of a module, an optimizer, a nested state dict, or an iterator of pairs."""
    if isinstance(state, Iterator | ItemsView):
        entries = (it for key, item in state for it in flattener.entries({key: item}))
    elif isinstance(state := flattener.state_of(state), Mapping | list):
        entries = (it for it in flattener.entries(state))
    else:
        raise TypeError(f"cannot save a {type(state).__name__}: give a module or a dict")
    names = set()
    for entry in entries:
        # The writer would take the second for a replica of the first.
        if entry[0] in names:
            raise ValueError(f"two entries are both named {entry[0]!r} once flattened")
        names.add(entry[0])
        yield entry
