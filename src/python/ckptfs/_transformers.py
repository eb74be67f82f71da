"""Runs transformers' own loading rules over deferred tensors.

The library renames each stored tensor, chooses its dtype, device and shard, applies a conversion
to some (stacking experts, say), and sets the parameter. Here nothing is read until that last step,
which queues a load into the parameter's memory, unless the conversion needs values.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ._arrays import as_torch
from ._checkpoint import LazyTensor
from ._hooks import Hooks, hooked, require, unfit
from ._weights import Weights
from .deferred import Deferred, Recorder

CORE = "transformers.core_model_loading"
MODELING = "transformers.modeling_utils"
DROP_IGNORED = f"{MODELING}:PreTrainedModel._adjust_missing_and_unexpected_keys(loading_info)"


def library(signature: str) -> Any:
    return getattr(*require(signature))


class Slice:
    """In place of safetensors' slice. It has no values, so any use that is not hooked fails."""

    __slots__ = ("lazy",)

    def __init__(self, lazy: LazyTensor) -> None:
        self.lazy = lazy

    def get_dtype(self) -> str:
        return self.lazy.dtype

    def get_shape(self) -> list[int]:
        return list(self.lazy.shape)


def slices(tensors: Mapping[str, LazyTensor]) -> dict[str, Slice]:
    return {name: Slice(lazy) for name, lazy in tensors.items()}


def on_meta(lazy: LazyTensor) -> torch.Tensor:
    dtype, shape = as_torch(lazy.name, lazy._code, lazy.shape)
    return torch.empty(shape, dtype=dtype, device="meta")


class Conversion:
    """The hooks for one run of the library's convert_and_load_state_dict_in_model()."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.device: Any = None  # of the parameter that is being converted
        self.is_sharded = False
        self.postponed: list[Callable[[], object]] = []
        self.spares: dict[int, tuple[Any, Any]] = {}
        self.converter = library(f"{CORE}:WeightConverter(operations)")
        self.plain = (self.converter, library(f"{CORE}:WeightRenaming()"))
        self.joins = (library(f"{CORE}:MergeModulelist()"), library(f"{CORE}:Concatenate()"))
        for field in "layer_targets", "quantization_operation", "operations":
            if not hasattr(self.converter, field):
                raise unfit(CORE, f"its converters have no {field}")

    def hooks(self) -> Hooks:
        return {
            f"{CORE}:deepcopy()": self.copy,
            f"{CORE}:spawn_materialize(tensor, device, dtype, sharding_op, tensor_idx)": self.spawn,
            f"{CORE}:WeightTransform.materialize_tensors()": self.collect,
            f"{CORE}:set_param_for_module(model, target_name, param_value)": self.set_parameter,
            f"{CORE}:offload_weight(weight)": self.offload,
        }

    def copy(self, original: Any, value: Any, *memo: Any) -> Any:
        """The library copies a converter for each expert, and keeps only a layer's first copy."""
        if memo or not isinstance(value, self.converter):
            return original(value, *memo)
        spare = self.spares.get(id(value))
        if spare is None or spare[1].layer_targets:
            spare = self.spares[id(value)] = value, original(value)
        return spare[1]

    def spawn(
        self,
        original: Any,
        thread_pool: Any,
        tensor: Any,
        device: Any = None,
        dtype: Any = None,
        sharding_op: Any = None,
        tensor_idx: int | None = None,
    ) -> Any:
        if not isinstance(tensor, Slice):
            return original(thread_pool, tensor, device, dtype, sharding_op, tensor_idx)
        return functools.partial(self.defer, tensor.lazy, device, dtype, sharding_op, tensor_idx)

    def defer(self, lazy: LazyTensor, device: Any, dtype: Any, shard: Any, at: int | None) -> Any:
        self.device, self.is_sharded = device, shard is not None
        tensor = self.recorder.tensor(lazy)
        if shard is not None:
            return shard.shard_tensor(tensor, tensor_idx=at, dtype=dtype)
        return tensor if dtype in (None, tensor.dtype) else tensor.to(dtype)

    def collect(self, original: Any, transform: Any) -> Any:
        collected = original(transform)
        only_joins = (
            type(transform) in self.plain
            and transform.quantization_operation is None
            and all(type(it) in self.joins for it in getattr(transform, "operations", ()))
        )
        if not only_joins:
            # On the device where the library would compute, and complete: it may launch kernels.
            collected = {key: list(map(self.load, some)) for key, some in collected.items()}
            self.finish()
        return collected

    def load(self, tensor: Any) -> Any:
        return self.recorder.load(tensor, self.device) if isinstance(tensor, Deferred) else tensor

    def set_parameter(self, original: Any, model: Any, name: str, value: Any, *rest: Any) -> None:
        call = functools.partial(original, model, name, self.load(value), *rest)
        if isinstance(value, Deferred) and (self.is_sharded or name.endswith("_extra_state")):
            self.postponed.append(call)  # it would wait for this load, with none behind it
        else:
            call()

    def finish(self) -> None:
        self.recorder.wait()
        while self.postponed:
            self.postponed.pop(0)()

    def offload(self, original: Any, weight: Any, *rest: Any) -> Any:
        weight = self.load(weight)
        self.recorder.wait()
        return original(weight, *rest)


def still_missing(model: Any, info: Any) -> set[str]:
    """Of what was not loaded, that which no tie fills and which the model does not do without."""
    library(DROP_IGNORED)(model, info)
    missing: set[str] = set(info.missing_keys)
    ties = model.all_tied_weights_keys
    filled = {source for tied, source in ties.items() if not missing >= {tied, source}}
    return {name for name in missing if ties.get(name, name) not in filled}


def essential(model: Any, names: Iterable[str]) -> list[str]:
    """The parameters of the base model's stacks of layers, embeddings, convolutions and norms.

    What a new task adds is meant to be untrained, and may lie in the base model too: a linear head,
    a pooler, or a bare parameter such as a mask token.
    """
    needed = {id(getattr(model.get_output_embeddings(), "weight", None))}
    for name, part in model.base_model.named_modules():
        may_be_new = isinstance(part, torch.nn.Linear) or "pooler" in name.split(".")
        is_leaf = next(part.children(), None) is None
        if isinstance(part, torch.nn.ModuleList) or (is_leaf and not may_be_new):
            needed.update(map(id, part.parameters()))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return [name for name in names if name in parameters and id(parameters[name]) in needed]


def skip_on_meta(original: Any, linear: Any) -> None:
    """On the meta device it changes nothing, and takes a third of the time to build a model."""
    if not all(it is None or it.is_meta for it in (linear.weight, linear.bias)):
        original(linear)


class Loader:
    """The hooks for one call of from_pretrained()."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.running = weights.stack.enter_context(contextlib.ExitStack())
        for signature in Conversion(Recorder()).hooks():
            require(signature)  # before anything is downloaded

    def hooks(self) -> Hooks:
        return {
            f"{MODELING}:_get_resolved_checkpoint_files"
            "(pretrained_model_name_or_path, variant, gguf_file, download_kwargs)": self.find_files,
            f"{MODELING}:load_state_dict(checkpoint_file, map_location)": self.read_file,
            f"{MODELING}:PreTrainedModel._load_pretrained_model"
            "(model, state_dict, checkpoint_files, load_config, expected_keys)": self.load,
            f"{MODELING}:PreTrainedModel._finalize_model_loading()": self.finalize,
            "torch.nn:Linear.reset_parameters()": skip_on_meta,
        }

    def find_files(self, original: Any, **kwargs: Any) -> Any:
        weights = self.weights
        if not kwargs["gguf_file"] and (folder := kwargs["pretrained_model_name_or_path"]):
            subfolder = kwargs["download_kwargs"].get("subfolder")
            if file := weights.stand_in(folder, subfolder, kwargs["variant"]):
                return [file], None
        files, index = original(**kwargs)
        if files and weights.changes_names:
            return [weights.register(files[0], weights.tensors(files))], None
        return files, index

    def read_file(self, original: Any, file: Any, map_location: Any = "cpu", **kwargs: Any) -> Any:
        """The library reads a file by itself to learn its dtype, and for DeepSpeed's ZeRO-3."""
        tensors = self.weights.found.get((str(file),))
        if tensors is None:
            return original(file, map_location, **kwargs)
        if map_location != "meta":
            return {name: lazy.torch(map_location) for name, lazy in tensors.items()}
        return {name: on_meta(lazy) for name, lazy in sorted(tensors.items())}

    def load(
        self,
        original: Any,
        model: Any,
        state_dict: Any,
        checkpoint_files: list[str] | None,
        load_config: Any,
        expected_keys: list[str] | None = None,
    ) -> Any:
        self.running.close()
        files = checkpoint_files
        tensors = self.weights.tensors(files) if files and state_dict is None else None
        is_zero3 = library(f"{MODELING}:is_deepspeed_zero3_enabled()")()
        if not files or tensors is None or (is_zero3 and not load_config.is_quantized):
            return original(model, state_dict, files, load_config, expected_keys)
        # Weights that stay on disk are read from the library's own files, or else written anew.
        files = files if os.path.exists(files[0]) else None
        with contextlib.ExitStack() as stack:
            conversion = Conversion(stack.enter_context(Recorder(follow_threads=False)))
            with hooked(conversion.hooks()):
                info, offloaded = original(
                    model, slices(tensors), files, load_config, expected_keys
                )
            conversion.recorder.start()
            if conversion.postponed:
                conversion.finish()
            self.check(model, info, expected_keys)
            if expected_keys is None:  # no adapter, so finalize() follows, beside the loads
                self.running.push(stack.pop_all())
        return info, offloaded

    def check(self, model: Any, info: Any, expected_keys: list[str] | None) -> None:
        state = model.state_dict(keep_vars=True)
        if any(isinstance(it, Deferred) for it in state.values()):
            raise unfit(CORE, "it sets parameters in another way")
        if info.missing_keys and not info.conversion_errors:
            left, wanted = copy.copy(info), set(state if expected_keys is None else expected_keys)
            missing = still_missing(model, left) & wanted
            lacking = missing if info.missing_keys >= wanted else essential(model, missing)
            self.weights.require(model, lacking, left.unexpected_keys)

    def finalize(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self.running:
            return original(*args, **kwargs)
