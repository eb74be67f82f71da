"""sglang serve --model-path MODEL --load-format ckptfs"""

from __future__ import annotations

import importlib
import json
import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import _engine
from ._arguments import Options
from ._hooks import hooked, require
from ._plugins import FORMAT, wrap
from ._weights import some
from .deferred import Deferred

MODULE = "sglang.srt.model_loader.loader"
ITERATE = f"{MODULE}:DefaultModelLoader._get_weights_iterator(source)"
GATHER = f"{MODULE}:DefaultModelLoader._get_all_weights(model_config, model)"
LOAD = f"{MODULE}:DefaultModelLoader.load_weights_only(model, weights)"
DECLARE = "sglang.srt.arg_groups.overrides:declare_resolution()"
ITERATORS = [
    f"{MODULE}:{kind}_weights_iterator(hf_weights_files)"
    for kind in ("safetensors", "buffered_multi_thread_safetensors", "pt", "multi_thread_pt")
]

logger = logging.getLogger("sglang.ckptfs")


def resolve_sources(arguments: Any) -> Options:
    """SGLang's load formats are a closed set, so it is told `auto`, and given stand-ins."""
    for signature in ITERATE, GATHER, LOAD, DECLARE, *ITERATORS:
        require(signature)
    extra = arguments.model_loader_extra_config or {}
    options, rest = _engine.split_options(json.loads(extra) if isinstance(extra, str) else extra)
    changes: dict[str, Any] = {"model_loader_extra_config": json.dumps(rest)}
    for field in "load_format", "speculative_draft_load_format":
        if getattr(arguments, field) == FORMAT:
            changes[field] = "auto"
    if arguments.load_format in (FORMAT, "auto"):
        given = arguments.model_path
        changes["model_path"] = _engine.model_stand_in(given, arguments.revision, options)
        if arguments.tokenizer_path == given:
            changes["tokenizer_path"] = changes["model_path"]
        if changes["model_path"] != given and arguments.served_model_name is None:
            # To SGLang, a colon begins the name of an adapter.
            name = _engine.public_name(given)
            changes["served_model_name"] = name.split("://")[-1].replace(":", "_")
        if draft := arguments.speculative_draft_model_path:
            revision = arguments.speculative_draft_model_revision
            own = _engine.without_assets(options)  # a draft has its own
            changes["speculative_draft_model_path"] = _engine.stand_in(draft, revision, own)
    overrides: Any = importlib.import_module(DECLARE.partition(":")[0])
    overrides.declare_resolution(arguments, FORMAT, **changes)
    return options


def corners(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The first element of each matrix of SGLang's own layers, which begin uninitialised."""
    return {
        name: it.data[(0,) * it.ndim]
        for name, it in model.named_parameters()
        if hasattr(it, "weight_loader") and it.ndim > 1
        if it.numel() and it.is_floating_point() and not it.is_meta
    }


def require_complete(model: torch.nn.Module, source: str) -> None:
    """SGLang skips the names that it does not know, and would serve whatever was in memory."""
    if left := [name for name, it in corners(model).items() if it == torch.finfo(it.dtype).min]:
        raise KeyError(
            f"{_engine.public_name(source)}: {type(model).__name__} found no stored tensor for "
            f"{some(left)}. Use strip or rename to make names match."
        )


def hook_loader(options: Options) -> None:
    stamped: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def gather(original: Callable[..., Any], self: Any, model_config: Any, model: Any) -> Any:
        # A draft borrows matrices, quantization makes some, and a reload may bring only a few.
        partial = model_config.is_draft_model or model_config.quantization or model in _engine.marks
        if not partial and _engine.is_stand_in(model_config.model_path):
            for corner in corners(model).values():
                corner.fill_(torch.finfo(corner.dtype).min)
            stamped.add(model)
        return original(self, model_config, model)

    def weights(_: object, hf_weights_files: list[str], *args: Any, **kwargs: Any) -> Any:
        return _engine.weights(hf_weights_files, options)

    def iterate(original: Callable[..., Any], self: Any, source: Any, **kwargs: Any) -> Any:
        source = _engine.redirected(source, options)
        with hooked(dict.fromkeys(ITERATORS, weights)):
            return original(self, source, **kwargs)

    def load(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        with _engine.recording(model) as recorder:
            result = original(model, *args, **kwargs)
        if model in stamped and _engine.local.source:
            stamped.remove(model)
            require_complete(model, _engine.local.source)
        logger.info("%s", _engine.summary(recorder))
        return result

    for signature in ITERATORS:
        require(signature)
    wrap(ITERATE, iterate)
    wrap(GATHER, gather)
    wrap(LOAD, load)
    # Loaders hand other tensors to threads, where each copy would wait for its own read.
    Deferred._sglang_runai_streamer_tensor = True  # type: ignore[attr-defined]
