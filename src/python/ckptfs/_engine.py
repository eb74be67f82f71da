"""What the adapters for serving engines share.

An engine keeps its own rules for choosing files, and only its iterators over them are replaced.
A source that it cannot open gets a stand-in: a folder with the source's assets, a note that says
where the weights are, and a safetensors file that ends after its header. Engines read that header
to learn, for one, which layers are quantized.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import gc
import json
import os
import pathlib
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch

from . import _core, _source
from ._arguments import URL, Options
from ._checkpoint import Checkpoint, NextCheckpoint
from ._weights import some
from .deferred import Deferred, Recorder

NOTE = "ckptfs-source.json"
# Engines run these in the midst of loading, with kernels that PyTorch may not show.
PROCESSING = ("process_weights_after_loading", "post_load_weights")


class Local(threading.local):
    recorder: Recorder | None = None
    reloads = False  # its model has been loaded before
    source: str | None = None  # of the stand-in that it is loading


local = Local()
marks: weakref.WeakKeyDictionary[torch.nn.Module, _core.Marks] = weakref.WeakKeyDictionary()


def split_options(config: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Those of an engine's loader settings that are ckptfs's, and the rest."""
    own = {key: value for key, value in config.items() if key in Options.__annotations__}
    return cast(Options, own), {key: value for key, value in config.items() if key not in own}


def public_name(name: str) -> str:
    """What was typed, without a web URL's password and query. Engines tell it to their clients."""
    if not name.lower().startswith(("http:/", "https:/")):
        return name
    return re.sub(r"(?<=:/)(/*)[^/?#]*@|[?#].*", r"\1", name)


def is_stand_in(name: str) -> bool:
    return os.path.isfile(os.path.join(name, NOTE))


def stand_in(name: str, revision: str | None, options: Options) -> str:
    """What to tell an engine in place of this source."""
    if is_stand_in(name):
        return name
    options = {"recipe": "auto", **options}
    checkpoint = _source.resolve(
        name, revision=revision, opener=NextCheckpoint, **options
    ).checkpoint
    if checkpoint is None:
        return name
    with checkpoint:
        files, header, end = dict(checkpoint.assets), {}, 0
        for key, lazy in checkpoint.items():
            span = [end, end := end + lazy.nbytes]
            header[key] = {"dtype": lazy.dtype, "shape": lazy.shape, "data_offsets": span}
        text = json.dumps({"__metadata__": dict(checkpoint.metadata), **header}).encode()
    # Mistral's own layout is known by the name of its weights.
    stem = "consolidated" if "params.json" in files and "config.json" not in files else "model"
    index = {"metadata": {}, "weight_map": dict.fromkeys(header, f"{stem}.safetensors")}
    note = {"source": name if URL.match(name) else os.path.abspath(name)}
    files[f"{stem}.safetensors"] = len(text).to_bytes(8, "little") + text
    files[f"{stem}.safetensors.index.json"] = json.dumps(index).encode()
    files[NOTE] = json.dumps(note | {"options": options}, default=os.fspath).encode()
    return _source.folder_of(files, name)


def model_stand_in(name: str, revision: str | None, options: Options) -> str:
    """The same for a source that must describe its model."""
    folder = stand_in(name, revision, options)
    if folder != name and not any(map(_source.CONFIG.fullmatch, os.listdir(folder))):
        cause = "it holds no config.json: name a folder that has one with the loader's `assets`"
        raise FileNotFoundError(errno.ENOENT, f"{name}: {cause}")
    return folder


def redirected(source: Any, options: Options) -> Any:
    """A loader's `Source` with its stand-in. It may be new, such as the next step of a run."""
    name = source.model_or_path
    native = _source.is_native(name)
    name = stand_in(name, source.revision, without_assets(options) if native else options)
    source = dataclasses.replace(source, model_or_path=name)
    if is_stand_in(name) and hasattr(source, "is_unused_weight"):
        source.is_unused_weight = None  # with it, an engine opens each file to see if it is needed
    return source


def without_assets(options: Options) -> Options:
    return cast(Options, {key: value for key, value in options.items() if key != "assets"})


def open_files(files: Sequence[str], options: Options) -> list[Checkpoint]:
    note = pathlib.Path(files[0]).with_name(NOTE)
    if note.is_file():
        known = json.loads(note.read_bytes())
        local.source = known["source"]
        opener = NextCheckpoint if local.reloads else Checkpoint
        return [opener(known["source"], **known["options"])]
    files, options = sorted(files), without_assets(options)
    try:
        return [Checkpoint(files, **options)]
    except OSError:
        # Engines accept a name in two files, and load both. Any other fault is raised again.
        return [Checkpoint(file, **options) for file in files]


def weights(files: Sequence[str], options: Options) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of the files that an engine chose: deferred ones inside recording()."""
    for checkpoint in open_files(files, options) if files else ():
        with checkpoint:
            # By name, a layer's tensors come together, as online quantization needs them to.
            names, recorder = sorted(checkpoint), local.recorder
            if recorder is None:
                yield from ((name, checkpoint[name].torch()) for name in names)
                continue
            recorder._queue.follows = local.reloads and _core.is_delta(checkpoint._handle)
            yield from recorder.tensors(checkpoint, names)
            recorder.wait()  # before the engine logs its time


@contextlib.contextmanager
def replaced(owner: object, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Puts a function in the place of one object's method."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = function
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


@contextlib.contextmanager
def recording(model: torch.nn.Module) -> Iterator[Recorder]:
    """Inside this block, the model's load_weights() runs in a Recorder.

    When it is reloaded from a delta, what still holds the last load's bytes gets only the changes.
    """
    recorder, load_weights = Recorder(), cast(Any, model).load_weights

    def recorded(*args: Any, **kwargs: Any) -> Any:
        if local.recorder is not None:
            return load_weights(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for owner, name in processing(model):
                paused = recorder.paused()(getattr(owner, name))
                stack.enter_context(replaced(owner, name, paused))
            # One collection over all that an engine has imported takes as long as a load.
            if not gc.get_freeze_count():
                gc.freeze()
                stack.callback(gc.unfreeze)
            stack.callback(setattr, local, "recorder", None)
            local.reloads = model in marks
            recorder._queue.marks = marks.setdefault(model, _core.marks_new())
            local.recorder = stack.enter_context(recorder)
            result = load_weights(*args, **kwargs)
            read_kept(model, recorder)
        return result

    local.source = None
    with replaced(model, "load_weights", recorded):
        yield recorder
    if local.source:
        require_taken(model, recorder, local.source)


def require_taken(model: torch.nn.Module, recorder: Recorder, source: str) -> None:
    """Engines may skip the names that they do not know, and then serve whatever was in memory."""
    if recorder._offered and recorder.report.bytes <= recorder._tiny_bytes:
        own = (name for name, _ in model.named_parameters())
        raise KeyError(
            f"{public_name(source)}: {type(model).__name__} took none of the stored tensors. "
            f"It has {some(own)}, and they are {some(recorder._offered)}. "
            "Use select and strip to make names match."
        )


def processing(model: torch.nn.Module) -> list[tuple[object, str]]:
    """The modules and quantization methods that have such a function, each with its name."""
    modules = list(model.modules())
    methods = [getattr(module, "quant_method", None) for module in modules]
    owners = {id(it): it for it in (*modules, *methods) if hasattr(it, "__dict__")}.values()
    return [(it, name) for it in owners for name in PROCESSING if hasattr(type(it), name)]


def read_kept(model: torch.nn.Module, recorder: Recorder) -> None:
    """Replaces the deferred tensors that a loader has made part of the model."""
    for module in model.modules():
        for table in cast(Any, (module._parameters, module._buffers, vars(module))):
            for name, kept in [it for it in table.items() if type(it[1]) is Deferred]:
                table[name] = recorder.load(kept)
                if isinstance(kept, torch.nn.Parameter):
                    table[name] = torch.nn.Parameter(table[name], kept.requires_grad)
                vars(table[name]).update(vars(kept))


def summary(recorder: Recorder) -> str:
    report = recorder.report
    sizes = f"{report.bytes:,} bytes, {recorder.eager_bytes:,} of them through host tensors"
    return f"ckptfs loaded {sizes}, in {report.seconds:.2f} s ({report.way or 'nothing to read'})"
