"""Changing a destination: fills and calls, in the order that load_state_dict() would make them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

from ._arguments import Callback, Dims
from ._arrays import dtype_code, holds_its_values, loaded_plain_types
from ._batch import Batch
from ._checkpoint import Checkpoint
from ._report import Tally
from ._shards import is_sharded


class Source(Protocol):
    """A tensor that is made of stored ones. A LazyTensor is the simplest."""

    @property
    def shape(self) -> Dims: ...

    @property
    def dtype(self) -> str: ...

    def _add_to(self, batch: Batch, target: Any) -> None: ...


Fill: TypeAlias = tuple[str | Source, Any]  # a stored name or a source, and an array that fits it


class Writes(contextlib.ExitStack):
    """Runs lists of fills. Of two fills for the same bytes, the later stands."""

    def __init__(
        self, checkpoint: Checkpoint, progress: Callback | None, new_batch: Callable[[Any], Batch]
    ) -> None:
        super().__init__()
        self.new_batch = new_batch
        self.checkpoint, self.tally = checkpoint, Tally(progress)
        self.pending: list[Batch] = []

    def plan(self, fills: list[Fill]) -> Batch:
        """Raises if a destination cannot be written."""
        checkpoint = self.checkpoint
        batch, indexes = self.enter_context(self.new_batch(checkpoint._handle)), checkpoint._tensors
        named = [indexes[source] for source, _ in fills if type(source) is str]
        # Of the sharded tensors, only one with offset fields has a class of PyTorch's own.
        whole = [array for _, array in fills if not hasattr(array, "global_shape")]
        is_usual = len(named) == len(whole) == len(fills)
        if is_usual and batch.add_dense(named, [None] * len(fills), whole):
            return batch
        plain = loaded_plain_types()
        for source, array in reversed(fills):
            if not isinstance(source, str):
                source._add_to(batch, array)
            elif (
                type(array) in plain
                and not hasattr(array, "global_shape")
                and holds_its_values(array)
            ):
                batch.add_tensor(indexes[source], None, None, array, dtype_code(array.dtype))
            elif is_sharded(array):
                checkpoint[source]._add_to(batch, array)
            else:
                batch.add(indexes[source], None, None, array)
        batch.plan()
        return batch

    def run(self, batch: Batch) -> None:
        batch.check(alone=True)
        with batch:
            self.tally.add(batch.run(self.tally.callback()))

    def flush(self) -> None:
        for batch in self.pending:
            batch.check(alone=len(self.pending) == 1)
        while self.pending:
            self.run(self.pending.pop(0))
