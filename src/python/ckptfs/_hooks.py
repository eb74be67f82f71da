"""Standing in for another library's private functions, on one thread and for one call."""

from __future__ import annotations

import contextlib
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

# Keyed by "module:function(parameters)", where the function may be a class's and the parameters
# are those relied on. Each is called with the original, and then with the original's arguments.
Hooks: TypeAlias = Mapping[str, Callable[..., Any]]


class Active(threading.local):
    def __init__(self) -> None:
        self.hooks: Hooks = {}


def require(signature: str) -> tuple[Any, str]:
    """The module or class that has this function, and its name there."""
    path, _, parameters = signature.removesuffix(")").partition("(")
    module, _, qualified = path.partition(":")
    outer, _, name = qualified.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{outer}")
        known = inspect.signature(getattr(owner, name)).parameters
        if name in vars(owner) and known.keys() >= set(parameters.replace(",", " ").split()):
            return owner, name
    except (ModuleNotFoundError, AttributeError) as error:
        raise unfit(module, f"it lacks {signature}") from error
    raise unfit(module, f"it lacks {signature}")


def unfit(module: str, cause: str) -> ImportError:
    library = module.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "(not installed)")
    return ImportError(f"this ckptfs does not fit {library} {version}: {cause}")


class Switch:
    """Takes a function's place while any thread has a hook for it. Others get the original."""

    def __init__(self, signature: str) -> None:
        self.owner, self.name = require(signature)
        self.users = 0
        self.original = vars(self.owner)[self.name]
        is_wrapped = isinstance(self.original, staticmethod | classmethod)
        function = self.original.__func__ if is_wrapped else self.original

        @functools.wraps(function)
        def switch(*args: Any, **kwargs: Any) -> Any:
            hook = active.hooks.get(signature)
            if hook is None or switches.get(signature) is not self:
                return function(*args, **kwargs)
            return hook(function, *args, **kwargs)

        self.own = type(self.original)(switch) if is_wrapped else switch
        setattr(self.owner, self.name, self.own)

    def remove(self) -> None:
        # It stays, and does nothing, if someone has since put a function of their own around it.
        if vars(self.owner).get(self.name) is self.own:
            setattr(self.owner, self.name, self.original)


active = Active()
switches: dict[str, Switch] = {}
lock = threading.Lock()


def release(signature: str) -> None:
    with lock:
        switches[signature].users -= 1
        if not switches[signature].users:
            switches.pop(signature).remove()


@contextlib.contextmanager
def hooked(hooks: Hooks) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for signature in hooks:
            require(signature)  # which may import, and so must not hold the lock
            with lock:
                if signature not in switches:
                    switches[signature] = Switch(signature)
                switches[signature].users += 1
                stack.callback(release, signature)
        stack.callback(setattr, active, "hooks", active.hooks)
        active.hooks = {**active.hooks, **hooks}
        yield
