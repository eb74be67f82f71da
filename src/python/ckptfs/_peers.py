"""The ranks that save together."""

from __future__ import annotations

import collections
import datetime
import errno
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
KINDS = OSError, KeyError, ValueError, TypeError

_made: collections.Counter[str] = collections.Counter()  # by the name of the process group


class Failure(NamedTuple):
    """What a rank tells the others of its exception."""

    kind: type[Exception]
    code: int | None
    text: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        kind = next((it for it in KINDS if isinstance(error, it)), RuntimeError)
        return cls(kind, getattr(error, "errno", None), f"{type(error).__name__}: {error}")

    def error(self, rank: int) -> Exception:
        """Of the same kind, so that all ranks take the same `except` clause."""
        text = f"rank {rank} of the group failed: {self.text}"
        return OSError(self.code, text) if self.kind is OSError and self.code else self.kind(text)


class Peers:
    """They meet over connections of their own, so never between the training's collectives.

    Those outlive destroy_process_group(), and break as soon as a rank dies.
    """

    def __init__(self, group: Any, timeout: float) -> None:
        dist: Any = sys.modules.get("torch.distributed")
        if group is None and dist and dist.is_available() and dist.is_initialized():
            group = dist.group.WORLD
        if group not in (None, False) and not (dist and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group: {group!r} is not a process group that this rank is in")
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self._group, self._timeout = group, datetime.timedelta(seconds=timeout)
        self._link: Any = None

    def job_rank(self, rank: int) -> int:
        """The number by which a load knows a rank of this group."""
        return int(sys.modules["torch.distributed"].get_global_rank(self._group, rank))

    def _connect(self) -> Any:
        dist, name = sys.modules["torch.distributed"], self._group.group_name
        _made[name] += 1
        store = dist.PrefixStore(f"ckptfs/{_made[name]}", self._group.get_group_store())
        return dist.ProcessGroupGloo(store, self.rank, self.size, self._timeout)

    def _gather(self, data: bytes) -> list[bytearray]:
        """All are equally long."""
        torch = sys.modules["torch"]
        buffers = [bytearray(data) for _ in range(self.size + 1)]
        own, *every = (torch.frombuffer(it, dtype=torch.uint8) for it in buffers)
        self._link.allgather([every], [own]).wait()
        return buffers[1:]

    def _exchange(self, pickled: bytes) -> list[bytearray]:
        longest = max(map(int.from_bytes, self._gather(len(pickled).to_bytes(8))))
        return self._gather(pickled.ljust(longest, b"\0"))

    def agree(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work fails on one, this raises on all."""
        if self.size == 1:
            return [work()]
        failure: BaseException | None = None
        try:
            own = pickle.dumps(work())
        except BaseException as error:
            failure, own = error, pickle.dumps(Failure.of(error))
        try:
            self._link = self._link or self._connect()
            said = [*map(pickle.loads, self._exchange(own))]
        except RuntimeError as error:
            text = f"a rank has died, or has not come to the save in time: {error}"
            raise failure or OSError(errno.ECONNABORTED, text) from error
        if failure:
            raise failure
        for rank, it in enumerate(said):
            if isinstance(it, Failure):
                raise it.error(rank)
        return said
