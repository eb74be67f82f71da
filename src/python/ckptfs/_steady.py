"""The tensors that only an optimizer's step changes, which may be copied until the next one."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from ._arrays import has_own_memory, instance_of, is_dtensor, is_torch


def storage_of(tensor: Any) -> Any:
    """None for a tensor whose memory cannot be told."""
    local = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local.untyped_storage() if has_own_memory(local) and not local.is_sparse else None


def tensors_of(optimizer: Any) -> Iterator[Any]:
    # The replay of a graph steps without calling the hooks.
    if any(group.get("capturable") for group in optimizer.param_groups):
        return
    for group in optimizer.param_groups:
        # What takes no gradient is changed, if at all, by something else.
        yield from (it for it in group["params"] if it.requires_grad)
    for state in optimizer.state.values():
        if isinstance(state, dict):
            yield from filter(is_torch, state.values())


def changed_by_forward(objects: Iterable[Any]) -> Iterator[Any]:
    for module in (it for it in objects if instance_of(it, "torch.nn", "Module")):
        yield from module.buffers()
        embeddings = (it for it in module.modules() if getattr(it, "max_norm", None) is not None)
        yield from (it for part in embeddings for it in part.parameters(recurse=False))


class Steady:
    """Tells them by their bytes' place, and notices most changes that come too early."""

    def __init__(self, optimizers: Iterable[Any], objects: Iterable[Any]) -> None:
        tensors = [it for optimizer in optimizers for it in tensors_of(optimizer)]
        early = set(map(storage_of, changed_by_forward(objects))) if tensors else set()
        self._owners: dict[Any, list[Any]] = {}
        for tensor in tensors:
            if (storage := storage_of(tensor)) is not None and storage not in early:
                self._owners.setdefault(storage, []).append(tensor)
        self._watched: list[tuple[str, Any, int, Any, int]] = []
        self._lock = threading.Lock()
        self._changed: str | None = None

    def admit(self, name: str, array: Any) -> bool:
        """Whether it is one. If so, it is watched from now on."""
        if not self._owners or not is_torch(array) or not array.is_contiguous():
            return False
        storage = storage_of(array)
        for owner in self._owners.get(storage, ()):
            local = owner._local_tensor if is_dtensor(owner) else owner
            begin = array.data_ptr() - local.data_ptr()
            if local.is_contiguous() and 0 <= begin <= local.nbytes - array.nbytes:
                self._watched.append((name, owner, owner._version, storage, storage.data_ptr()))
                return True
        return False

    def release(self) -> None:
        """For as soon as all are copied. Only the first call looks."""
        with self._lock:
            for name, owner, version, storage, address in self._watched:
                if owner._version != version or storage.data_ptr() != address:
                    self._changed = name
            self._watched, self._owners = [], {}

    def check(self) -> None:
        if self._changed is not None:
            raise RuntimeError(
                f"tensor {self._changed!r} was changed outside the optimizer's step while it was "
                "being copied: call saver.wait_copied() before such a change"
            )
