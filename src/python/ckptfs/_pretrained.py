"""from_pretrained() of transformers and diffusers, with ckptfs reading the weights."""

from __future__ import annotations

import importlib.util
import os
from typing import Any, cast

from ._arguments import URL, Options, Path
from ._checkpoint import Checkpoint
from ._hooks import hooked
from ._weights import Weights, some

UNHOOKED = "Only a class of transformers or diffusers gets its weights: for others, export it"


def take_options(source: Path | Checkpoint, kwargs: dict[str, Any]) -> Options:
    """Of the names that both use, `dtype` is the library's, and so is `cache_dir` but for a URL."""
    names = Options.__annotations__.keys() - {"dtype", "keep"}
    if not (isinstance(source, str) and URL.match(source)):
        names -= {"cache_dir"}
    given = {name: kwargs.pop(name) for name in names & kwargs.keys()}
    return cast(Options, {name: value for name, value in given.items() if value is not None})


def from_pretrained(
    cls: Any, source: Path | Checkpoint, /, *args: Any, strict: bool = True, **kwargs: Any
) -> Any:
    """What cls.from_pretrained(source, ...) returns, for a class of transformers or diffusers.

    The source is a hub id or anything that open() takes, and open()'s options may stand among the
    library's arguments. Unless `strict` is false, it is a KeyError if the source lacks a weight
    of the model's layers, embeddings, convolutions or norms.
    """
    if not (isinstance(cls, type) and hasattr(cls, "from_pretrained")):
        given = f"the class {cls.__name__}" if isinstance(cls, type) else f"a {type(cls).__name__}"
        raise TypeError(f"give a class that has from_pretrained() and then the source, not {given}")
    if not isinstance(source, str | bytes | os.PathLike | Checkpoint):
        raise TypeError(
            f"the source is a path or a hub id, not a {type(source).__name__}: "
            "load_into() fills a model that exists"
        )
    bases = {(it.__module__.partition(".")[0], it.__name__) for it in cls.__mro__}
    options = take_options(source, kwargs)
    weights = Weights(source, strict, kwargs, options)
    with weights.stack:
        if any(library == "diffusers" for library, _ in bases):
            from . import _diffusers

            weights.stack.enter_context(hooked(_diffusers.hooks(weights)))
        if ("diffusers", "ModelMixin") not in bases and importlib.util.find_spec("transformers"):
            from . import _transformers

            weights.stack.enter_context(hooked(_transformers.Loader(weights).hooks()))
        try:
            return cls.from_pretrained(weights.name, *args, **kwargs)
        except Exception as error:
            names_it = weights.name in str(error)
            if weights.checkpoint is not None and names_it:
                is_hooked = any(library in ("transformers", "diffusers") for library, _ in bases)
                advice = "assets=DIR gives others" if is_hooked else UNHOOKED
                error.add_note(
                    f"That folder has the assets of {weights.origin}: "
                    f"{some(weights.checkpoint.assets) or 'none'}. {advice}."
                )
            elif weights.doubt and (names_it or isinstance(error, OSError)):
                error.add_note(weights.doubt)
            raise
