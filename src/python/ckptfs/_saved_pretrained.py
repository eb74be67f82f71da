"""For load_into: what save_pretrained() wrote, under the names of the model's own state dict."""

from __future__ import annotations

import copy
import functools
import os
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from . import _core
from ._arguments import Dims
from ._arrays import dtype_code, instance_of
from ._batch import Batch
from ._checkpoint import Checkpoint, LazyTensor
from ._hooks import hooked, unfit
from ._modules import COMPILED
from ._report import Report
from ._shards import local_pieces
from ._transformers import CORE, DROP_IGNORED, MODELING, library, on_meta
from ._writes import Source
from .deferred import Recorder

Entries: TypeAlias = dict[str, str | Source]
SAMPLED_ROWS = 8


class Converted(NamedTuple):
    """A tensor that the library makes of stored ones. What it only moves goes directly."""

    shape: Dims
    dtype: str
    make: Callable[[Recorder], torch.Tensor]

    def _add_to(self, batch: Batch, target: Any) -> None:
        batch.add_later(functools.partial(self.fill, list(local_pieces(target, batch))))

    def fill(self, pieces: list[tuple[tuple[slice, ...], Any]]) -> Report:
        with torch.no_grad(), Recorder(follow_threads=False) as recorder:
            value = self.make(recorder)
            for box, piece in pieces:
                piece.copy_(value[box])
        return recorder.report


def converted(like: torch.Tensor, make: Callable[[Recorder], torch.Tensor]) -> Converted:
    return Converted(tuple(like.shape), _core.dtype_name(dtype_code(like.dtype)), make)


class Group(NamedTuple):
    """The stored tensors that one of the library's converters takes together."""

    model: Any
    key: str
    converter: Any
    members: list[tuple[str, str, LazyTensor]]  # each with its key and the pattern that it matched

    def run(self, make: Callable[[LazyTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern, lazy in self.members:
            converter.add_tensor(self.key, key, pattern, make(lazy))
        made = converter.convert(self.key, model=self.model, config=self.model.config)
        return {key: it[0] if isinstance(it, list) else it for key, it in made.items()}

    def one(self, key: str, recorder: Recorder) -> torch.Tensor:
        return self.run(recorder.tensor)[key]

    def entries(self) -> Entries:
        try:
            made = self.run(on_meta)
        except (RuntimeError, ValueError) as error:
            raise self.members[0][2]._error(
                f"it does not convert to {self.key!r}: {error}"
            ) from error
        return {key: converted(it, functools.partial(self.one, key)) for key, it in made.items()}


def by_rules(model: Any, rules: list[Any], tensors: dict[str, LazyTensor], state: Any) -> Entries:
    """The names that from_pretrained() would give them."""
    rename = library(f"{CORE}:rename_source_key(weight_renamings, base_model_prefix)")
    renamings = [it for it in rules if instance_of(it, CORE, "WeightRenaming")]
    converters = [it for it in rules if instance_of(it, CORE, "WeightConverter")]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    entries: Entries = {}
    groups: dict[str, Group] = {}
    for old in sorted(tensors, key=library(f"{CORE}:dot_natural_key()")):
        key, pattern = rename(old, renamings, converters, model.base_model_prefix, state)
        if key not in state and old in state:
            key, pattern = old, None
        if key in state and pattern is not None:
            group = groups.setdefault(key, Group(model, key, by_pattern[pattern], []))
            group.members.append((old, pattern, tensors[old]))
        else:
            entries[tensors[old].name if key in entries else key] = tensors[old].name
    for group in groups.values():
        entries |= group.entries()
    extra = entries.keys() - state.keys()
    info = types.SimpleNamespace(missing_keys=set(), unexpected_keys=set(extra))
    library(DROP_IGNORED)(model, info)
    return {key: it for key, it in entries.items() if key in state or key in info.unexpected_keys}


def differ(a: LazyTensor, b: LazyTensor) -> bool:
    """Whether two matrices are found to. Each step of training changes every row of a head."""
    first, second = (_core.tensor_info(it._checkpoint._handle, it._index) for it in (a, b))
    if a.ndim != 2 or first[:2] != second[:2] or first[3] == second[3]:
        return False
    try:
        return a[:SAMPLED_ROWS].tobytes() != b[:SAMPLED_ROWS].tobytes()
    except OSError:
        return False  # the load reports it, if it needs these rows


def check_ties(checkpoint: Checkpoint, entries: Mapping[str, str | Source], state: Any) -> None:
    """The library unties weights that are stored with different values. One would be lost here."""
    first: dict[int, str] = {}
    for key, name in entries.items():
        if key in state and isinstance(name, str) and name in checkpoint:
            other = first.setdefault(id(state[key]), name)
            if other != name and differ(checkpoint[other], checkpoint[name]):
                raise checkpoint[name]._error(
                    f"it differs from {other!r}, but the model ties them: build the model with "
                    "from_pretrained(), which unties them, or exclude one"
                )


def of_model(model: Any, tensors: dict[str, LazyTensor], state: dict[str, Any]) -> Entries | None:
    for key in set(model._keys_to_ignore_on_save or ()) - tensors.keys():
        state.pop(key, None)
    if all(
        key in state and getattr(state[key], "shape", None) == it.shape
        for key, it in tensors.items()
    ):
        return None
    # A model saves by the rules that it was loaded with, which may include its user's.
    if own := getattr(model, "_weight_conversions", None):
        entries = by_rules(model, copy.deepcopy(own), tensors, state)
        if entries.keys() <= state.keys():
            return entries
    standard = library("transformers.conversion_mapping:get_model_conversion_mapping(hf_quantizer)")
    rules = standard(model, hf_quantizer=getattr(model, "hf_quantizer", None))
    return by_rules(model, rules, tensors, state)


class Renamed(Exception):
    """Stops PEFT's load once it has the final state dict, and before it writes."""


def stop(original: Any, model: Any, state: dict[str, Any], **options: Any) -> None:
    raise Renamed(state)


def adapter_for(model: Any, path: str) -> str:
    """PEFT saves each adapter but the default in a folder of its name."""
    folder = os.path.basename(
        os.path.abspath(os.path.dirname(path) if os.path.isfile(path) else path)
    )
    if folder in model.peft_config:
        return folder
    active = model.active_adapters
    names: list[str] = active() if callable(active) else active
    if len(names) != 1:
        raise ValueError(f"{path}: it holds one adapter, but {names} are active: use set_adapter()")
    return names[0]


def of_adapter(
    model: Any, path: str, tensors: dict[str, LazyTensor], state: dict[str, Any]
) -> Entries:
    adapter, module = adapter_for(model, path), "peft.utils.save_and_load"
    recorder = Recorder(follow_threads=False)
    given = {key: recorder.tensor(lazy) for key, lazy in tensors.items()}
    names = {id(tensor): tensors[key].name for key, tensor in given.items()}
    try:
        with hooked({f"{module}:_find_mismatched_keys(model, peft_model_state_dict)": stop}):
            library(f"{module}:set_peft_model_state_dict(adapter_name)")(model, given, adapter)
        raise unfit(module, "set_peft_model_state_dict() has changed")
    except Renamed as renamed:
        final = renamed.args[0]
    if "prompt_embeddings" in final:
        final[f"prompt_encoder.{adapter}.embedding.weight"] = final.pop("prompt_embeddings")
    # The base model stays as it is. AdaLoRA has just replaced its parameters.
    own = uncompiled(model.state_dict(keep_vars=True)).items()
    state.clear()
    state.update((key, it) for key, it in own if key in final or adapter in key.split("."))
    return {
        key: names.get(id(it)) or converted(it, functools.partial(lambda value, _: value, it))
        for key, it in final.items()
    }


def uncompiled(state: dict[str, Any]) -> dict[str, Any]:
    return {key.replace(COMPILED, ""): it for key, it in state.items()}


def saved_entries(
    checkpoint: Checkpoint, names: dict[str, str], model: Any, state: dict[str, Any]
) -> Entries | None:
    """None if the stored names are the model's own. Takes out of `state` what is never saved."""
    tensors = {key: checkpoint[name] for key, name in names.items() if name in checkpoint}
    if not tensors or COMPILED in "".join(tensors):
        return None
    own = uncompiled(state)
    adapters, shared = getattr(model, "peft_config", {}).keys(), tensors.keys() & own.keys()
    # PEFT saves an adapter's keys without its name.
    unnamed = adapters and all(adapters.isdisjoint(key.split(".")) for key in shared)
    if unnamed and len(shared) < len(tensors):
        entries: Entries | None = of_adapter(model, checkpoint.path, tensors, own)
    elif instance_of(model, MODELING, "PreTrainedModel"):
        entries = of_model(model, tensors, own)
        if not checkpoint._defers_base:  # else only changes are to be read
            check_ties(checkpoint, entries or names, own)
    else:
        return None
    for key in list(state):
        if (plain := key.replace(COMPILED, "")) in own:
            state[key] = own[plain]
        else:
            del state[key]
    return entries and entries | {key: name for key, name in names.items() if key not in tensors}
