"""Saving while training goes on."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, Unpack

from . import _core, _steps, _unheard
from ._arguments import Path, WriteOptions, encode_options
from ._arrays import is_torch
from ._flatten import Flattener, named_entries
from ._pack import Pack
from ._peers import Peers
from ._shares import Item, Sharing, items_of
from ._steady import Steady
from ._writing import Writing

USUAL_DELTAS, MOST_DELTAS = 16, 64

_numbers: dict[bytes, int] = {}  # the last that any Saver here has given out, by folder


class Pending:
    """One save, from the moment that its tensors are being copied."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.items: list[Item] = []
        self.flattener = Flattener()
        self.step: _steps.NewStep | None = None  # on the first rank
        self.writing: Writing | None = None
        self.steady = Steady((), ())
        self.failure: BaseException | None = None
        self.ended = threading.Event()

    def wait_copied(self) -> None:
        if writing := self.writing:
            writing.wait_copied()
            self.steady.release()

    def close(self) -> None:
        if self.writing:
            self.writing.cancel()
        self.writing = None
        if self.step:
            self.step.close()


class Saver:
    """Saves steps into a folder or a bucket, and writes them while training goes on.

    keep: how many steps stay. An older one goes once the new one is durable, and none needs it.
    delta: each step stores only what differs from the one before. After 16 of those, or after as
        many as is given, one is written in full.
    optimizer: one or several. Their parameters and state are then copied beside the next forward
        and backward pass, and their next step() waits for that.
    staging: the most host memory that snapshots may take, such as "20G".
    group: the ranks that save together. By default all do; with False, this one saves alone.
    timeout: the seconds for which a rank waits for the others.
    """

    def __init__(
        self,
        folder: Path,
        *,
        keep: int | None = None,
        delta: bool | int = False,
        optimizer: Any = None,
        staging: int | str | None = None,
        compress: bool = True,
        group: Any = None,
        timeout: float = 1800,
        **options: Unpack[WriteOptions],
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep: {keep!r} is not an int of 1 or more")
        if not isinstance(delta, int) or not 0 <= delta <= MOST_DELTAS:
            raise ValueError(f"delta: {delta!r} is not a bool, or an int from 0 to {MOST_DELTAS}")
        self._deltas = USUAL_DELTAS if delta is True else delta
        self._chain: list[bytes] = []  # the last full step, and the deltas that stand on it
        run = os.fsencode(_core.clean_path(os.fsencode(folder)))
        self._run = os.path.join(os.getcwdb(), run) if _steps.is_local(run) else run
        self._keep, self._compress, self._options = keep, compress, options
        self._staging: _core.Staging | None = _core.staging_new(
            None if staging is None else str(staging), encode_options(options, WriteOptions)
        )
        self._peers = Peers(group, timeout)
        self._sharing = Sharing(self._peers)
        self._number: int | None = None  # of the last save into the folder
        self._pending: Pending | None = None
        self._process = os.getpid()
        several = isinstance(optimizer, Iterable)
        self._optimizers = [*optimizer] if several else [optimizer] if optimizer else []
        hooks = contextlib.ExitStack()
        self._unhook = weakref.finalize(self, hooks.close)
        for it in self._optimizers:
            if not hasattr(it, "register_step_pre_hook"):
                raise TypeError(f"optimizer: {type(it).__name__} is not a PyTorch optimizer")
            hooks.callback(it.register_step_pre_hook(before_step(weakref.ref(self))).remove)

    @property
    def staging_bytes(self) -> int:
        """The host memory that it holds for snapshots."""
        return _core.staging_size(self._staging) if self._staging else 0

    def latest(self) -> str | None:
        """The path of the newest whole step that a Saver wrote there, or None."""
        path = _steps.latest_in(self._run)
        return None if path is None else os.fsdecode(path)

    def save(self, state: Any, name: str) -> None:
        """Returns once training may go on. FOLDER/NAME appears when every rank is durable.

        It first waits for the previous save, and raises if that has failed.
        """
        if self._staging is None or self._process != os.getpid():
            raise ValueError("the saver is closed, or belongs to the process that forked this one")
        if self._pending:
            self._pending.ended.wait()
        pending, peers = Pending(name), self._peers
        try:
            begun = peers.agree(lambda: self._begin(pending, state))
            if len(names := {it[0] for it in begun}) > 1:
                raise ValueError(f"the ranks are saving different steps: {sorted(names)}")
            own = self._sharing.own(pending.items, pending.flattener.objects)
            peers.agree(lambda: self._start(pending, own, *begun[0][1:]))
            writing = pending.writing
            threading.Thread(target=self._finish, args=[pending], daemon=False).start()
        except BaseException:
            pending.close()
            raise
        self._pending = pending
        assert writing
        try:
            writing.wait_copied(steady_too=False)
        except BaseException:  # the caller cannot know that its tensors are still being read
            writing.cancel()
            raise

    def _begin(self, pending: Pending, state: Any) -> tuple[str, bytes, int, bytes | None]:
        self.wait()  # here, so that it raises also on a rank that has had the failure from wait()
        if isinstance(state, Iterator):
            raise TypeError(
                "cannot snapshot an iterator, which may change what it has yielded: "
                "give a module or a dict, or use ckptfs.save"
            )
        name = _steps.check_name(pending.name)
        for entry in named_entries(state, pending.flattener):
            pending.items += items_of(*entry, self._peers.size)
        if self._peers.rank:
            return pending.name, b"", 0, None
        step = pending.step = _steps.NewStep(self._run, name)
        if len(self._chain) > self._deltas or step.path in self._chain:
            self._chain = []
        return pending.name, step.folder, step.save_id, self._chain[-1] if self._chain else None

    def _start(
        self, pending: Pending, own: list[Item], folder: bytes, save_id: int, base: bytes | None
    ) -> None:
        pack, objects = Pack(self._compress, self._options), pending.flattener.objects
        pack.base, pack.in_series = base, bool(self._deltas)
        steady = pending.steady = Steady(self._optimizers, objects)
        names = {it.name for it in pending.items}
        if self._peers.size > 1 and not self._peers.rank:  # so that they keep their order
            for it in pending.items:
                if not it.is_value:
                    pack.declare(
                        it.name, it.nesting, it.content.dtype, it.shape or it.content.shape
                    )
        for name, nesting, content, shape, start, _ in own:
            if isinstance(content, tuple):
                pack.add_value(name, nesting, *content)
            elif shape is not None and name not in names:
                raise ValueError(
                    f"tensor {name!r}: another rank holds other values for the same part of it; "
                    "if they are different tensors, as in a pipeline, give them different names"
                )
            else:
                late = is_torch(content) and steady.admit(name, content)
                pack.add_tensor(name, nesting, content, shape, start, steady=late)
        pack.check_empty(objects)
        pack.versions = "".join(pending.flattener.versions)
        assert self._staging
        pending.items, pending.flattener = [], Flattener()
        pending.writing = pack.start(folder, self._staging, save_id, self._peers.rank)

    def _finish(self, pending: Pending) -> None:
        """Sleeps in the library for all but moments. A normal exit waits for this thread."""
        try:
            try:
                self._peers.agree(lambda: self._write(pending))
                self._peers.agree(lambda: self._commit(pending))
            finally:
                pending.close()
        except BaseException as error:
            error.add_note(f"while saving step {pending.name!r} in the background")
            pending.failure = error
            _unheard.add(pending.ended)
            logging.getLogger("ckptfs").error("saving step %r failed: %s", pending.name, error)
        finally:
            pending.ended.set()
        if pending.failure:
            _unheard.outlast_forked()

    def _write(self, pending: Pending) -> None:
        pending.wait_copied()
        pending.steady.check()
        if pending.step:
            if self._number is None:
                self._number = max((it.number for it in _steps.steps_in(self._run)), default=0)
            self._number = _numbers[self._run] = max(self._number, _numbers.get(self._run, 0)) + 1
            pending.step.announce(self._number)
        assert pending.writing
        pending.writing.finish()

    def _commit(self, pending: Pending) -> None:
        if not pending.step or not self._number:
            return
        pending.step.commit(self._peers.size)
        self._chain.append(pending.step.path)
        if self._keep:
            surplus = _steps.surplus(_steps.steps_in(self._run), self._number, self._keep)
            for it in _steps.unneeded(self._run, surplus):
                _steps.remove(it.path, it.save_id, it.is_committed)

    def wait_copied(self) -> None:
        """Waits until every tensor may be changed, as the optimizer's step does."""
        if self._pending and self._process == os.getpid():
            self._pending.wait_copied()

    def wait(self) -> None:
        """Waits until the last save is durable, and raises if it has failed."""
        if (pending := self._pending) and self._process == os.getpid():
            pending.ended.wait()
            self._pending = None
            if pending.failure:
                _unheard.remove(pending.ended)
                raise pending.failure

    def close(self) -> None:
        """Waits, and frees the memory."""
        try:
            self.wait()
        finally:
            if not self._pending:
                self._staging = None
                self._unhook()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def before_step(saver: weakref.ref[Saver]) -> Callable[..., None]:
    """The optimizer does not keep the saver's memory alive."""

    def wait_copied(*_: object) -> None:
        if alive := saver():
            alive.wait_copied()

    return wait_copied
