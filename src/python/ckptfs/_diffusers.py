"""Runs diffusers' own loading rules over deferred tensors."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ._checkpoint import LazyTensor
from ._hooks import Hooks, hooked
from ._weights import Weights
from .deferred import Recorder

MODELING = "diffusers.models.modeling_utils"
LOADING = "diffusers.models.model_loading_utils"


class StateDict(collections.UserDict[str, Any]):
    """Makes each tensor when it is asked for, so that the host never holds the whole model."""

    make: Callable[[LazyTensor], Any] = staticmethod(LazyTensor.torch)

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        return self.make(value) if isinstance(value, LazyTensor) else value


def find_file(
    weights: Weights, original: Any, folder: Any, *, weights_name: str, **kwargs: Any
) -> Any:
    variant = ".".join(weights_name.split(".")[1:-1]) or None
    file = weights.stand_in(folder, kwargs.get("subfolder"), variant)
    return file or original(folder, weights_name=weights_name, **kwargs)


def read_file(weights: Weights, original: Any, file: Any, **kwargs: Any) -> Any:
    if isinstance(file, StateDict | dict):
        return file
    tensors = weights.tensors([file])
    return original(file, **kwargs) if tensors is None else StateDict(tensors)


@contextlib.contextmanager
def deferring(state: StateDict) -> Iterator[None]:
    """Parameters are set at the end, since each would otherwise wait for its own load."""
    recorder, calls = Recorder(follow_threads=False), []
    state.make = recorder.tensor

    def postpone(original: Any, model: Any, name: str, device: Any, value: Any, **kw: Any) -> None:
        value = recorder.load(value, device)
        calls.append(functools.partial(original, model, name, device, value=value, **kw))

    setter = f"{LOADING}:set_module_tensor_to_device(module, tensor_name, device, value)"
    with recorder, hooked({setter: postpone}):
        yield
    for call in calls:
        call()


def load_model(
    weights: Weights,
    original: Any,
    cls: Any,
    model: Any,
    state: Any,
    files: list[str],
    origin: Any,
    names: list[str],
    **kwargs: Any,
) -> Any:
    if kwargs.get("tp_shard_specs") is not None:  # the library then slices the files by itself
        if weights.changes_names:
            raise ValueError(f"{weights.origin}: diffusers' tensor parallelism takes no options")
    elif state is None and (tensors := weights.tensors(files)) is not None:
        state, names = StateDict(tensors), list(tensors)
    if not isinstance(state, StateDict):
        return original(cls, model, state, files, origin, names, **kwargs)
    kwargs["is_parallel_loading_enabled"] = False
    # Quantizers launch kernels of their own, and offloading writes to files.
    to_disk = kwargs["offload_state_dict"] or "disk" in (kwargs["device_map"] or {}).values()
    defers = kwargs["low_cpu_mem_usage"] and kwargs["hf_quantizer"] is None and not to_disk
    with deferring(state) if defers else contextlib.nullcontext():
        result = original(cls, model, state, files, origin, names, **kwargs)
        weights.require(model, *result[1:3])
    return result


def hooks(weights: Weights) -> Hooks:
    functions: dict[str, Callable[..., Any]] = {
        f"{MODELING}:_get_model_file(weights_name, subfolder)": find_file,
        f"{MODELING}:load_state_dict(checkpoint_file)": read_file,
        f"{LOADING}:load_state_dict(checkpoint_file)": read_file,
        f"{MODELING}:ModelMixin._load_pretrained_model(model, state_dict, resolved_model_file, "
        "loaded_keys, hf_quantizer, low_cpu_mem_usage, device_map, offload_state_dict, "
        "is_parallel_loading_enabled)": load_model,
    }
    return {key: functools.partial(function, weights) for key, function in functions.items()}
