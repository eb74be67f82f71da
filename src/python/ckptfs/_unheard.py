"""Background failures that no call has raised. While there is one, an exit has the status 1."""

import contextlib
import os
import sys
import threading
import weakref

from . import _core

POLL = 0.1  # seconds

_failures: set[object] = set()
_staying: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_lock = threading.Lock()


def add(key: object) -> None:
    with _lock:
        _failures.add(key)
        _core.fail_at_exit(True)


def remove(key: object) -> None:
    """For when the failure is raised. In an atexit handler, that is only printed."""
    if threading.current_thread().is_alive():
        with _lock:
            _failures.discard(key)
            _core.fail_at_exit(bool(_failures))


def outlast_forked() -> None:
    """What multiprocessing has forked skips exit(), so the failed thread stays to end it."""
    module = sys.modules.get("multiprocessing")
    if not module or not module.parent_process() or module.get_start_method() == "spawn":
        return
    _staying.add(threading.current_thread())
    while working := [
        it for it in threading.enumerate() if it.is_alive() and not it.daemon and it not in _staying
    ]:
        working[0].join(POLL)  # it may come to stay too
        if not _failures:
            break
    if _failures:
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(AttributeError, ValueError, OSError):
                stream.flush()
        os._exit(1)


def _forget() -> None:
    global _lock
    _failures.clear()
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_forget)
