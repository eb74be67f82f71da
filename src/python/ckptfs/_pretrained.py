"""from_pretrained() of transformers and diffusers, with ckptfs reading the weights."""

from __future__ import annotations

import importlib.util
from typing import Any, cast

from ._arguments import URL, Options, Path
from ._checkpoint import Checkpoint
from ._hooks import hooked
from ._weights import Weights, some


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
    of the model's layers or embeddings.
    """
    if not hasattr(cls, "from_pretrained"):
        raise TypeError(f"{cls!r} has no from_pretrained(): give a class, and then the source")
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
            if weights.checkpoint is not None and weights.name in str(error):
                error.add_note(
                    f"That folder has the assets of {weights.origin}: "
                    f"{some(weights.checkpoint.assets) or 'none'}. assets=DIR gives others."
                )
            raise
