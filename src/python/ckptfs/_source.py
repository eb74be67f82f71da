"""Any source, as a model that libraries such as transformers and vLLM can find."""

from __future__ import annotations

import errno
import hashlib
import os
import pathlib
import re
import tempfile
from collections.abc import Mapping
from typing import NamedTuple, Unpack

from . import _core
from ._arguments import URL, Options, Path
from ._checkpoint import Checkpoint

HUB_ID = re.compile(r"\w[^/]*(/[^/]+)?")
PIPELINE = re.compile(r"(modular_)?model_index\.json")
CONFIG = re.compile(r"(config|adapter_config|params)\.json")
# The ranks of a DCP save write shard-*.safetensors, in which each tensor is only a piece.
WEIGHTS = re.compile(r"(?!shard-).*\.safetensors|.*model.*\.bin|consolidated.*\.pth?|.*\.gguf")


class Source(NamedTuple):
    name: str  # what to tell the library: a hub id or a local folder
    checkpoint: Checkpoint | None  # None if the library finds the weights' files by itself
    doubt: str = ""  # why the library may then find nothing


def is_native(source: Path) -> bool:
    """Whether it is a hub id or a model's folder, in which libraries choose the files themselves.

    A hub id is left to them too, so that their cache, revisions, tokens and offline mode apply.
    """
    name = _core.clean_path(os.fsencode(source))
    if URL.match(name):
        return False
    if not os.path.isdir(name):
        is_hub_id = bool(HUB_ID.fullmatch(name)) and not os.path.lexists(name)
        return is_hub_id or name.endswith(".gguf")
    files = os.listdir(name)
    pipeline, config, weights = (
        any(map(kind.fullmatch, files)) for kind in (PIPELINE, CONFIG, WEIGHTS)
    )
    return pipeline or (config and weights)


def resolve(
    source: Path | Checkpoint,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    opener: type[Checkpoint] = Checkpoint,
    **options: Unpack[Options],
) -> Source:
    """Opens what is not native, and puts its assets in a folder. The caller closes it.

    The library is to be given the same `subfolder`, so the assets go there.
    """
    if isinstance(source, Checkpoint):
        if options:
            raise TypeError(f"the checkpoint is open already: give {', '.join(options)} to open()")
        return Source(folder_of(source.assets, source.path), source)
    name = _core.clean_path(os.fsencode(source))
    if name.startswith("hf://") and revision:
        raise ValueError(f"{name}: give the revision in the URL, as hf://org/name@{revision}")
    # In a single file, a subfolder is one of the assets' own.
    inside = subfolder if subfolder and not os.path.isfile(name) else ""
    path = os.path.join(name, inside) if inside else name
    if options.get("assets") is None and is_native(path if os.path.isdir(name) else name):
        doubt = f"There is no file or folder {name!r}, so it was taken for a hub id."
        return Source(name, None, "" if os.path.lexists(name) else doubt)
    options.setdefault("recipe", "auto")
    try:
        checkpoint = opener(path, **options)
    except OSError as error:
        if error.errno == errno.ENODATA and os.path.isdir(path):
            # Without weights, it may still be a tokenizer's.
            return Source(name, None, f"ckptfs found no weights in {error.strerror}.")
        raise
    assets = {os.path.join(inside, asset): data for asset, data in checkpoint.assets.items()}
    return Source(folder_of(assets, path), checkpoint)


def folder_of(assets: Mapping[str, bytes], origin: str) -> str:
    """A folder named after these files' contents, the same for every process of this user.

    It is kept, since models and tokenizers remember where they came from and read there again.
    """
    digest = hashlib.sha256()
    for name, data in sorted(assets.items()):
        if not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise OSError(errno.EBADMSG, f"{origin}: asset {name!r} lies outside its folder")
        digest.update(b"%b\0%d\0" % (os.fsencode(name), len(data)))
        digest.update(data)
    root = private_root()
    folder = root / digest.hexdigest()[:32]
    folder.mkdir(exist_ok=True)
    for name, data in assets.items():
        path = folder / name
        if path.is_file() and path.read_bytes() == data:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            written = pathlib.Path(scratch, "asset")
            written.write_bytes(data)
            written.replace(path)  # another rank sees all of the file or none
    return str(folder)


def private_root() -> pathlib.Path:
    """Assets include code, so nobody else may be able to change them."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = pathlib.Path(cache, "ckptfs", f"assets-{os.geteuid()}").absolute()
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = root.lstat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o077:
            raise PermissionError(errno.EACCES, "not a folder for this user alone", str(root))
    except OSError as error:
        error.add_note("A model's config and tokenizer go there. XDG_CACHE_HOME moves the folder.")
        raise
    return root
