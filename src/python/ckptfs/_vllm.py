"""vllm serve MODEL --load-format ckptfs"""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from . import _engine
from ._hooks import hooked, require
from ._plugins import VLLM_CONFIGS
from ._report import Report

MODULE = "vllm.model_executor.model_loader.default_loader"
SAFETENSORS = f"{MODULE}:safetensors_weights_iterator(hf_weights_files, safetensors_load_strategy)"
PICKLES = f"{MODULE}:pt_weights_iterator(hf_weights_files)"

for signature in (
    f"{MODULE}:DefaultModelLoader._get_weights_iterator(source)",
    f"{MODULE}:DefaultModelLoader.load_weights(model, model_config)",
    SAFETENSORS,
    PICKLES,
    *VLLM_CONFIGS,
):
    require(signature)

default: Any = importlib.import_module(MODULE)
logger = default.init_logger("vllm.ckptfs")


def resolve_sources(arguments: Any) -> None:
    """Gives vLLM's arguments stand-ins for the sources that it cannot open."""
    options, _ = _engine.split_options(arguments.model_loader_extra_config or {})
    given = arguments.model
    find = _engine.stand_in if arguments.hf_config_path else _engine.model_stand_in
    arguments.model = find(given, arguments.revision, options)
    if arguments.model != given:
        arguments.served_model_name = arguments.served_model_name or _engine.public_name(given)
        if arguments.tokenizer == given:
            arguments.tokenizer = arguments.model
    options = _engine.without_assets(options)  # a draft has its own
    if getattr(arguments, "spec_model", None):
        arguments.spec_model = _engine.stand_in(arguments.spec_model, None, options)
    if (draft := arguments.speculative_config) and draft.get("model"):
        name = _engine.stand_in(draft["model"], draft.get("revision"), options)
        arguments.speculative_config = {**draft, "model": name}


class Loader(default.DefaultModelLoader):  # type: ignore[misc]
    report: Report  # of the last load
    eager_bytes: int

    def __init__(self, load_config: Any) -> None:
        config = copy.copy(load_config)
        self._options, rest = _engine.split_options(config.model_loader_extra_config)
        config.load_format = "auto"
        # vLLM refuses the keys that it does not know either.
        config.model_loader_extra_config = rest | {"enable_multithread_load": False}
        super().__init__(config)

    def _get_weights_iterator(self, source: Any) -> Any:
        source = _engine.redirected(source, self._options)
        with hooked(dict.fromkeys((SAFETENSORS, PICKLES), self._iterate)):
            return super()._get_weights_iterator(source)

    def _iterate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given.get("safetensors_load_strategy") == "torchao":
            return original(*args, **kwargs)  # it builds tensor subclasses from the files
        return _engine.weights(given["hf_weights_files"], self._options)

    def load_weights(self, model: Any, model_config: Any) -> None:
        with self._recording(model):
            super().load_weights(model, model_config)

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **kwargs: Any) -> None:
        with self._recording(model):
            super().reload_model(vllm_config, model_config, model, **kwargs)

    @contextlib.contextmanager
    def _recording(self, model: Any) -> Iterator[None]:
        with _engine.recording(model) as recorder:
            yield
        self.report, self.eager_bytes = recorder.report, recorder.eager_bytes
        logger.info("%s", _engine.summary(recorder))
