"""The steps in a Saver's folder. Each is a folder of packs, with a note that a Saver wrote it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import json
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor  # now: it cannot be imported during an exit
from typing import TypeVar

from . import _core
from ._arguments import URL
from ._checkpoint import Checkpoint

COMMIT = b"pack.commit"
HIDDEN = b".ckptfs-tmp-"
NOTE = re.compile(rb"saver-([0-9a-f]{16})\.json")
LOOKERS = 16  # in a bucket, each look is a round trip

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Step:
    """One save into a step's folder, whether or not it came to stand."""

    path: bytes
    save_id: int
    number: int  # counts the folder's saves, so that no clock decides their order
    is_committed: bool
    is_original: bool  # it has the name under which it was saved


def check_name(name: object) -> bytes:
    if not isinstance(name, str):
        raise TypeError(f"a step's name is a string, not {name!r}")
    encoded = os.fsencode(name)
    if name in ("", ".", "..") or "/" in name or "\0" in name or encoded.startswith(HIDDEN):
        raise ValueError(f"{name!r} cannot name a step: it must be the name of one folder")
    return encoded


def note_name(save_id: int) -> bytes:
    return b"saver-%016x.json" % save_id


def is_local(path: bytes) -> bool:
    return not URL.match(os.fsdecode(path))


def names_in(folder: bytes) -> list[bytes]:
    try:
        return _core.list_folder(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def committed_in(folder: bytes) -> int:
    """The id of the save that stands there, or 0."""
    try:
        return _core.committed_id(folder)
    except FileNotFoundError:
        return 0


def is_damage(error: OSError, path: bytes) -> bool:
    """Any other failure may pass, and must not make a job resume from an older step."""
    if error.errno == errno.EBADMSG:
        logging.getLogger("ckptfs").warning("passing over %r: %s", os.fsdecode(path), error)
    return error.errno in (errno.EBADMSG, errno.ENOENT, errno.ENODATA, errno.EINPROGRESS)


def saves_in(run: bytes, name: bytes) -> list[Step]:
    path, saves = _core.join(run, name), []
    try:
        notes = [it for it in map(NOTE.fullmatch, names_in(path)) if it]
    except PermissionError:  # such as lost+found
        if not is_local(run):
            raise
        return []
    try:
        committed = committed_in(path) if notes else 0
        for note in notes:
            with contextlib.suppress(ValueError, LookupError, TypeError):
                said = json.loads(_core.read_note(_core.join(path, note[0])))
                save_id, original = int(note[1], 16), said["name"] == os.fsdecode(name)
                saves += [Step(path, save_id, int(said["number"]), save_id == committed, original)]
    except OSError as error:
        if not is_damage(error, path):
            raise
    return saves


def look_at_each(run: bytes, look: Callable[[bytes, bytes], T]) -> dict[bytes, T]:
    names = [it for it in names_in(run) if not it.startswith(HIDDEN)]
    with ThreadPoolExecutor(LOOKERS) as pool:
        try:
            return dict(zip(names, pool.map(lambda name: look(run, name), names), strict=True))
        except RuntimeError:  # a process that is exiting gets no new threads
            return {name: look(run, name) for name in names}


def steps_in(run: bytes) -> list[Step]:
    """From the oldest to the newest."""
    steps = (step for saves in look_at_each(run, saves_in).values() for step in saves)
    return sorted(steps, key=lambda it: (it.number, it.save_id, it.is_original, it.path))


def latest_in(run: bytes) -> bytes | None:
    for step in reversed(steps_in(run)):
        try:
            if step.is_committed:
                Checkpoint(step.path).close()
                return step.path
        except OSError as error:
            if not is_damage(error, step.path):
                raise
    return None


def remove(path: bytes, save_id: int, is_committed: bool = False) -> None:
    """Only that save's files. The note goes last, so that a removal that is cut short is redone."""
    if is_committed:
        _core.remove_files(path, [COMMIT])
    part = b"part-%016x-" % save_id
    _core.remove_files(path, [it for it in names_in(path) if it.startswith(part)])
    _core.remove_files(path, [note_name(save_id)])
    if is_local(path):
        with contextlib.suppress(OSError):  # it holds something else
            os.rmdir(path)


def surplus(steps: list[Step], newest: int, keep: int | None) -> list[Step]:
    """What is to go now that the save with that number stands."""
    older = [it for it in steps if it.is_original and it.number < newest]
    standing = [it for it in older if it.is_committed]
    kept = standing if keep is None else standing[::-1][: keep - 1]
    return [it for it in older if it not in kept]


def base_of(run: bytes, name: bytes) -> bytes | None:
    path = _core.join(run, name)
    try:
        return _core.base_of(path)
    except OSError as error:
        if is_damage(error, path) or (is_local(run) and isinstance(error, PermissionError)):
            return None
        raise


def unneeded(run: bytes, steps: list[Step]) -> list[Step]:
    """Those that no other checkpoint in the folder stands on. A delta comes before its base."""
    leaving = {_core.real_path(it.path) for it in steps if it.is_committed}
    found = look_at_each(run, base_of) if leaving else {}
    bases = {_core.real_path(_core.join(run, name)): it for name, it in found.items() if it}
    needed: set[bytes] = set()
    for path in bases.keys() - leaving:
        while path in bases and (path := bases[path]) not in needed:
            needed.add(path)
    return [
        it for it in steps[::-1] if not it.is_committed or _core.real_path(it.path) not in needed
    ]


class NewStep:
    """A step that is being saved, on the rank that commits it.

    A new step on a disk lies in a hidden folder until it stands. Elsewhere the commit file alone
    shows it, and a step of the same name stands until then.
    """

    def __init__(self, run: bytes, name: bytes) -> None:
        self.name, self.path = name, _core.join(run, name)
        self.folder, self._hidden = self.path, None
        if is_local(run):
            os.makedirs(run, exist_ok=True)
            if not names_in(self.path) and (opened := _core.folder_open(self.path)):
                self._hidden, self.folder = opened
            else:
                os.makedirs(self.path, exist_ok=True)
        self.save_id = _core.new_save_id(self.folder)

    def announce(self, number: int) -> None:
        note = json.dumps({"name": os.fsdecode(self.name), "number": number})
        _core.write_note(_core.join(self.folder, note_name(self.save_id)), f"{note}\n".encode())

    def commit(self, parts: int) -> None:
        _core.commit(self.folder, self.save_id, parts)
        if self._hidden:
            try:
                _core.folder_publish(self._hidden)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
                self._move_in(parts)
        else:
            own, names = note_name(self.save_id), names_in(self.path)
            _core.remove_files(self.path, [it for it in names if NOTE.fullmatch(it) and it < own])

    def _move_in(self, parts: int) -> None:
        """The program has put files of its own there meanwhile."""
        for name in sorted(set(names_in(self.folder)) - {COMMIT}, reverse=True):
            os.rename(os.path.join(self.folder, name), os.path.join(self.path, name))
        _core.commit(self.path, self.save_id, parts)

    def close(self) -> None:
        """Takes away what was written, unless it stands. What stays goes after a later save."""
        if self._hidden:
            _core.folder_close(self._hidden)
        with contextlib.suppress(OSError):
            if committed_in(self.path) != self.save_id:
                remove(self.path, self.save_id)
