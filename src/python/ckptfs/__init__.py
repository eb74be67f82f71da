"""Load model checkpoints, or any slices of them, straight into host or CUDA memory."""

import importlib
from typing import TYPE_CHECKING, Any

from ._checkpoint import Checkpoint, LazyTensor, open
from ._core import VERSION as __version__  # noqa: F401
from ._load import Filling, fill, load
from ._load_into import LoadResult, load_into
from ._pretrained import from_pretrained
from ._report import Report
from ._save import save
from ._saver import Saver
from ._stream import Stream, stream
from ._values import Opaque

if TYPE_CHECKING:
    from . import dcp as dcp
    from . import deferred as deferred

__all__ = [
    "Checkpoint",
    "Filling",
    "LazyTensor",
    "LoadResult",
    "Opaque",
    "Report",
    "Saver",
    "Stream",
    "fill",
    "from_pretrained",
    "load",
    "load_into",
    "open",
    "save",
    "stream",
]


def __getattr__(name: str) -> Any:
    # These import PyTorch, which is optional and takes seconds.
    if name in ("dcp", "deferred"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
