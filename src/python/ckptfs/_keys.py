"""The keys that a name was joined from, and the nesting that records them (docs/pack-format.md)."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import json
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ._plain import load_pickle
from ._values import Opaque

STEP = re.compile(r"(?:\{([0-9a-f]+)\})?(?:([sklti])|p\(([0-9a-f]+)\))(\+*)")
NESTING = re.compile(f"(?:{STEP.pattern})+")
INTEGER = re.compile("0|-?[1-9][0-9]{0,4000}")
SEQUENCES: dict[str, Any] = {"l": [], "t": ()}


class Step(NamedTuple):
    key: Any  # an Opaque if rebuilding it would run the file's code
    text: str  # its part of the name
    container: Any  # an empty one like that which holds the key; it is shared, so do not change it
    typed: bool = True  # False if only the key's text was stored, as by DCP


class Form(NamedTuple):
    """A step without its name."""

    letter: str
    parts: int
    container: Any
    pickled: bytes


@functools.lru_cache(maxsize=256)
def forms_of(nesting: bytes) -> tuple[Form, ...]:
    """From the last step to the first. There are none for a nesting of a later release."""
    text = nesting.decode("latin-1")
    forms = [
        Form(letter, 1 + len(dots), SEQUENCES.get(letter, empty_dict(kind)), bytes.fromhex(key))
        for kind, letter, key, dots in (STEP.findall(text) if NESTING.fullmatch(text) else ())
    ]
    return tuple(reversed(forms))


def empty_dict(pickled: str) -> Any:
    with contextlib.suppress(Exception):
        if pickled and isinstance(made := load_pickle(bytes.fromhex(pickled)), dict) and not made:
            return made
    return {}


def unpickled_key(pickled: bytes, text: str, weights_only: bool) -> Any:
    if not weights_only:
        return pickle.loads(pickled)
    with contextlib.suppress(Exception):
        hash(key := load_pickle(pickled))
        return key
    return Opaque(text)


def steps_of(name: str, nesting: bytes | None, weights_only: bool) -> tuple[Step, ...] | None:
    forms, parts, steps = forms_of(nesting or b""), name.split("."), []
    for form in forms:
        whole = len(parts) >= form.parts  # unless a prefix was stripped
        start = 0 if form is forms[-1] else -form.parts
        text = ".".join(parts[start:])
        del parts[start:]
        if form.pickled and whole:
            key = unpickled_key(form.pickled, text, weights_only)
            steps.append(Step(key, text, form.container))
        elif form.letter in ("i", "l", "t") and INTEGER.fullmatch(text):
            steps.append(Step(int(text), text, form.container))
        else:
            container = {} if form.letter in SEQUENCES else form.container
            steps.append(Step(text, text, container, form.letter != "k"))
        if not parts:
            break
    return tuple(reversed(steps)) or None


def nest(entries: Iterable[tuple[Sequence[Step], Any]]) -> Any:
    """The containers that put each item at the end of its steps, of which it has at least one.

    A list or tuple that has lost an item, as to `exclude`, becomes a dict of the other places.
    """
    groups: dict[str, list[tuple[Sequence[Step], Any]]] = {}
    firsts: dict[str, Step] = {}
    for steps, item in entries:
        firsts.setdefault(steps[0].text, steps[0])
        groups.setdefault(steps[0].text, []).append((steps[1:], item))
    items = {}
    for text, group in groups.items():
        # A pickled module is a value, with its tensors listed under it.
        leaves = [item for steps, item in group if not steps]
        items[firsts[text].key] = leaves[0] if leaves else nest(group)
    like: Any = next((step.container for step in firsts.values()), {})
    if isinstance(like, dict):
        made = copy.copy(like)
        for key, item in items.items():
            made[key] = item
        return made
    if items.keys() != set(range(len(items))):
        return items
    return type(like)(items[i] for i in range(len(items)))


def versions_of(records: str) -> dict[str, Any]:
    """From the catalog's records to each module's `_metadata`, by the prefix of its entries."""
    fields, versions = iter(records.split("\0")), {}
    for prefix, text in zip(fields, fields, strict=False):
        with contextlib.suppress(ValueError):
            versions[prefix] = json.loads(text)
    return versions


def spell_versions(prefix: str, node: Any) -> str:
    """The records for a state dict's `_metadata`. What JSON cannot hold is left as text."""
    metadata, records = getattr(node, "_metadata", None), []
    for module, it in metadata.items() if isinstance(metadata, dict) else ():
        usual = type(it) is dict and len(it) == 1 and type(version := it.get("version")) is int
        text = f'{{"version": {version}}}' if usual else json.dumps(it, default=str)
        records.append(f"{prefix}{module}{'.' if module else ''}\0{text}\0")
    return "".join(records) if "\0" not in prefix else ""


def spell_class(node: Any) -> str:
    """What comes before each of a container's steps. It is nothing for a plain dict or a list."""
    if type(node) in (collections.OrderedDict, collections.Counter):
        empty = type(node)()
    elif type(node) is collections.defaultdict and isinstance(node.default_factory, type):
        empty = collections.defaultdict(node.default_factory)
    else:
        return ""
    with contextlib.suppress(pickle.PicklingError, AttributeError):
        return f"{{{pickle.dumps(empty, 2).hex()}}}"
    return ""


def spell_key(node: Any, key: object) -> str:
    """A step, but for the dots in its text."""
    if not isinstance(node, Mapping):
        return "t" if isinstance(node, tuple) else "l"
    if type(key) is str or type(key) is int:
        return "s" if type(key) is str else "i"
    return f"p({pickle.dumps(key, 2).hex()})"


def spell_dcp_path(name: str, path: object) -> str:
    """The nesting for an entry of a planner's data, in which a dict's keys have become strings."""
    if not isinstance(path, tuple) or ".".join(map(str, path)) != name:
        return ""
    steps = ("l" if type(key) is int else "k" + "+" * str(key).count(".") for key in path[1:])
    return "k" + "".join(steps)
