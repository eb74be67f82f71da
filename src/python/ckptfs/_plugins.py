"""The entry points that vLLM and SGLang call in each of their processes, whatever they load with.

So these import nothing that the engine has not, and raise nothing until ckptfs is asked for.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ._hooks import require, unfit

FORMAT = "ckptfs"
SWITCH = "CKPTFS"  # "1", or the options as JSON. SGLang's processes inherit it
VLLM_CONFIGS = (
    "vllm.engine.arg_utils:EngineArgs.create_engine_config(self)",
    "vllm.engine.arg_utils:EngineArgs.create_model_config(self)",
)


def adapter(engine: str) -> Any:
    return importlib.import_module(f"._{engine}", __package__)


def wrap(signature: str, hook: Callable[..., Any]) -> None:
    """From now on, `hook` is called with the original function and then its arguments."""
    owner, name = require(signature)
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    is_static = isinstance(vars(owner)[name], staticmethod)
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)


class OnImport:
    """Calls a function with a module, as soon as someone else has imported that."""

    def __init__(self, name: str, function: Callable[[Any], None]) -> None:
        self._name, self._function, self._finding = name, function, False
        if name in sys.modules:
            function(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *search: object) -> ModuleSpec | None:
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._execute, loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self._name:
            self._function(module)


def register_vllm() -> None:
    def before_config(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        if str(self.load_format).lower() == FORMAT:
            adapter("vllm").resolve_sources(self)
        return original(self, *args, **kwargs)

    def wrap_arguments(_: ModuleType) -> None:
        for signature in VLLM_CONFIGS:
            with contextlib.suppress(ImportError):  # the adapter says so, if it is ever needed
                wrap(signature, before_config)

    def add_loader(loaders: Any) -> None:
        with contextlib.suppress(AttributeError):  # vLLM then does not know the format

            class CkptfsLoader(loaders.BaseModelLoader):  # type: ignore[misc]
                def __new__(cls, load_config: Any) -> Any:
                    return adapter("vllm").Loader(load_config)

            loaders.register_model_loader(FORMAT)(CkptfsLoader)

    OnImport("vllm.engine.arg_utils", wrap_arguments)
    OnImport("vllm.model_executor.model_loader", add_loader)


def register_sglang() -> None:
    given = os.environ.get(SWITCH, "")
    wanted = given not in ("", "0")

    def resolve(arguments: Any, previous: Callable[[Any], None]) -> None:
        os.environ[SWITCH] = given  # an earlier engine of this process may have set it
        if wanted or arguments.load_format == FORMAT:
            os.environ[SWITCH] = json.dumps(adapter("sglang").resolve_sources(arguments))
        previous(arguments)

    def hook_loader(_: ModuleType) -> None:
        adapter("sglang").hook_loader(json.loads(given) if given.startswith("{") else {})

    try:
        try:
            groups = "sglang.srt.arg_groups"
            hooks, _ = require(f"{groups}.resolution_hooks:register_resolution_hook(name)")
            hooks.register_resolution_hook("handle_model_source_paths")(resolve)
            importlib.import_module(f"{groups}.choices").add_load_format_choices([FORMAT])
        except (AttributeError, ValueError) as error:
            raise unfit("sglang", str(error)) from error
        if wanted:
            OnImport("sglang.srt.model_loader.loader", hook_loader)
    except ImportError as error:
        if wanted:
            raise SystemExit(error) from error  # SGLang would log anything else, and go on
