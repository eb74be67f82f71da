"""The keys that a name was joined from, and the nesting that records them (docs/pack-format.md)."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import json
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ._plain import load_pickle
from ._values import Opaque

HEX = "((?:[0-9a-f]{2})+)"
STEP = re.compile(rf"(?:\{{{HEX}\}})?(?:([sklti])|p\({HEX}\))(\+*)(?:#([0-9]{{1,9}}))?")
NESTING = re.compile(f"(?:{STEP.pattern})+(?:=[A-Z])?(?:@[0-9,/]+)?")
NUMPY, WITH_GRAD, PARAMETER, FROZEN_PARAMETER = "NGPF"  # what a tensor was, if not a plain one
INTEGER = re.compile("0|-?[1-9][0-9]{0,4000}")
SEQUENCES: dict[str, Any] = {"l": [], "t": ()}


class Step(NamedTuple):
    key: Any  # an Opaque if rebuilding it would run the file's code
    text: str  # its part of the name
    container: Any  # an empty one like that which holds the key; it is shared, so do not change it
    typed: bool = True  # False if only the key's text was stored, as by DCP
    passed: int = 0  # how many items without tensors come right before this one
    kind: bytes = b""  # the pickle of the container's class, if `container` only stands in for it
    convert: Callable[[Any], Any] | None = None  # from the stand-in to that class


class Form(NamedTuple):
    """A step without its name."""

    letter: str
    parts: int
    container: Any
    pickled: bytes
    passed: int
    kind: bytes


@functools.lru_cache(maxsize=256)
def forms_of(nesting: bytes) -> tuple[Form, ...]:
    """From the last step to the first. There are none for a nesting of a later release."""
    text = nesting.decode("latin-1")
    forms = []
    for kind, letter, key, dots, passed in STEP.findall(text) if NESTING.fullmatch(text) else ():
        container, unknown = empty_container(letter, bytes.fromhex(kind))
        count = int(passed or 0)
        forms.append(Form(letter, 1 + len(dots), container, bytes.fromhex(key), count, unknown))
    return tuple(reversed(forms))


def empty_container(letter: str, pickled: bytes) -> tuple[Any, bytes]:
    """A plain one and the pickle, if that is not plain data."""
    plain = SEQUENCES.get(letter, {})
    with contextlib.suppress(Exception):
        made = load_pickle(pickled) if pickled else None
        if isinstance(made, collections.deque if letter == "l" else type(plain)) and not made:
            return made, b""
    return plain, pickled


def guise_of(nesting: bytes | None) -> str:
    return (nesting or b"").partition(b"=")[2][:1].decode("latin-1")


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
        key: Any = text
        if form.pickled and whole:
            key = unpickled_key(form.pickled, text, weights_only)
        elif form.letter in ("i", "l", "t") and INTEGER.fullmatch(text):
            key = int(text)
        container = {} if key is text and form.letter in SEQUENCES else form.container
        steps.append(Step(key, text, container, form.letter != "k", form.passed, form.kind))
        if not parts:
            break
    return tuple(reversed(steps)) or None


def nest(entries: Iterable[tuple[Sequence[Step], Any]], tensors: int) -> Any:
    """The containers that put each item at the end of its steps, of which it has at least one.

    The entries begin with that many `tensors`. A list or tuple that has lost an item, as to
    `exclude`, becomes a dict of the other places.
    """
    groups: dict[str, list[tuple[Sequence[Step], Any]]] = {}
    firsts: dict[str, Step] = {}
    counts: dict[str, int] = {}
    for at, (steps, item) in enumerate(entries):
        firsts.setdefault(text := steps[0].text, steps[0])
        groups.setdefault(text, []).append((steps[1:], item))
        if at < tensors:
            counts[text] = counts.get(text, 0) + 1
    others, order, items = itertools.islice(groups, len(counts), None), [], {}
    for text in counts:
        order += [*itertools.islice(others, firsts[text].passed), text]
    for text in *order, *others:
        # A pickled module is a value, with its tensors listed under it.
        leaves = [item for steps, item in groups[text] if not steps]
        items[firsts[text].key] = leaves[0] if leaves else nest(groups[text], counts.get(text, 0))
    first = next(iter(firsts.values()), Step("", "", {}))
    if isinstance(first.container, dict):
        made = filled(copy.copy(first.container), items)
    elif items.keys() == set(range(len(items))):
        made = copy.copy(first.container)
        made += tuple(items[i] for i in range(len(items)))
    else:
        return items
    return first.convert(made) if first.convert else made


def filled(mapping: Any, items: Mapping[Any, Any]) -> Any:
    """Item by item, since a Counter's update() adds."""
    for key, item in items.items():
        mapping[key] = item
    return mapping


def converter(kind: object, plain: object) -> Callable[[Any], Any] | None:
    """What makes a container of that class from a plain one. None if it is no such class."""
    if not isinstance(kind, type):
        return None
    made: Any = kind
    if isinstance(plain, tuple):
        return made._make if issubclass(kind, tuple) and hasattr(kind, "_make") else None
    if isinstance(plain, dict) and issubclass(kind, dict):
        return lambda items: filled(made.__new__(kind), items)  # as unpickling does
    return kind if issubclass(kind, Mapping if isinstance(plain, dict) else list) else None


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
    """What comes before each of a container's steps. It is nothing for a plain one."""
    kind = type(node)
    if kind in (dict, list, tuple):
        return ""
    if kind in (collections.OrderedDict, collections.Counter):
        pickled = pickle.dumps(kind(), 2)
    elif kind is collections.defaultdict:
        try:
            pickled = pickle.dumps(kind(node.default_factory), 2)
        except (pickle.PicklingError, AttributeError):
            pickled = pickle.dumps(None, 2)  # only a destination can supply a lambda
    else:
        # Written out, since pickle refuses a local class. Protocol 4 allows a dot in the name.
        pickled = b"\x80\x04" + f"c{kind.__module__}\n{kind.__qualname__}\n.".encode()
    return f"{{{pickled.hex()}}}"


def spell_guise(array: Any) -> str:
    """What ends a tensor's nesting."""
    plain, with_grad = guises_of(array.__class__)
    return with_grad if with_grad and array.requires_grad else plain


@functools.lru_cache(maxsize=64)
def guises_of(kind: type) -> tuple[str, str]:
    """Without a gradient and with one. By class, since isinstance() is slow for a Parameter."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and issubclass(kind, torch.nn.Parameter):
        return "=" + FROZEN_PARAMETER, "=" + PARAMETER
    if torch and issubclass(kind, torch.Tensor):
        return "", "=" + WITH_GRAD
    return "=" + NUMPY if numpy and issubclass(kind, numpy.ndarray) else "", ""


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
