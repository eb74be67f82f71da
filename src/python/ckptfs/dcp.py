"""A StorageReader and a StorageWriter for torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, Unpack

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItem,
)
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from . import _core
from ._arguments import Options, Path, Progress, WriteOptions, as_callback, encode_options
from ._arrays import as_torch, in_values
from ._batch import Batch, shape_of
from ._checkpoint import Checkpoint, misfit
from ._keys import spell_dcp_path, steps_of
from ._pack import Pack, make_folder
from ._plain import is_rewritten
from ._stager import Stager
from ._values import SMALL_PICKLE, Kind, Opaque, to_blob

__all__ = ["Reader", "Writer"]

T = TypeVar("T")


def _finished(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def _resolves_in_place(planner: LoadPlanner) -> bool:
    """Other planners may hand out one buffer for every item, so they get one item at a time."""
    kind = type(planner)
    return bool(getattr(planner, "supports_batched_resolve", False)) or (
        kind.resolve_tensor is DefaultLoadPlanner.resolve_tensor
        and kind.commit_tensor is DefaultLoadPlanner.commit_tensor
    )


def _dcp_would_drop(checkpoint: Checkpoint, name: str) -> bool:
    """An empty dict in the metadata makes the planner expect the names of PyTorch 2.3."""
    if checkpoint.format == "dcp":
        return False
    blob = _core.read_value(checkpoint._handle, checkpoint._values[name], True)
    if blob is not None and (len(blob) > SMALL_PICKLE or not is_rewritten(blob)):
        return False
    return isinstance(value := checkpoint.value(name), dict) and not value


class _KeyPaths(Mapping[str, Any]):
    """The planner_data: the keys and indices that each name was joined from, worked out on use.

    Keys may have dots of their own, so splitting a name would nest a state dict wrongly.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._path = checkpoint.path
        names = (*checkpoint, *checkpoint.value_names)
        self._nestings = {name: checkpoint._nesting(name) for name in names}

    def __getitem__(self, name: str) -> Any:
        steps = steps_of(name, self._nestings[name], weights_only=True)
        if not steps:
            raise ValueError(f"{self._path}: nothing records how {name!r} was nested")
        # To DCP, a number is a place in a list, and a dict's keys are strings.
        return tuple(it.text if isinstance(it.container, dict) else it.key for it in steps)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._nestings.get(name))

    def __iter__(self) -> Iterator[str]:
        return filter(self._nestings.get, self._nestings)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Reader(StorageReader):
    """Reads a checkpoint of any format for dcp.load, resharded to any mesh.

    Values must be plain data unless `weights_only` is False. By default it is False only for DCP's
    own format, whose values PyTorch's reader unpickles too.
    """

    def __init__(
        self,
        path: Path,
        *,
        weights_only: bool | None = None,
        progress: Progress = None,
        **options: Unpack[Options],
    ):
        encode_options(options)
        self._weights_only = weights_only
        self.path, self._progress, self._options = path, progress, options
        self._open: Checkpoint | None = None

    @property
    def checkpoint_id(self) -> str:
        return _core.clean_path(os.fsencode(self.path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return os.path.exists(checkpoint_id) or os.fspath(checkpoint_id).startswith(
            ("s3://", "https://", "http://", "hf://")
        )

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path, self._open = checkpoint_id or self.path, None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """Shows each tensor as one chunk: the library reshards far faster than a planner can."""
        checkpoint = self._open = Checkpoint(self.path, **self._options)
        return self._describe(checkpoint)

    def _describe(self, checkpoint: Checkpoint) -> Metadata:
        entries: dict[str, TensorStorageMetadata | BytesStorageMetadata] = {}
        handle, forms = checkpoint._handle, dict[object, tuple[Any, torch.Size, torch.Size]]()
        for name, index in checkpoint._tensors.items():
            if (stored := _core.tensor_info(handle, index)[:2]) not in forms:
                dtype, shape = as_torch(name, *stored)
                forms[stored] = dtype, torch.Size((0,) * len(shape)), torch.Size(shape)
            dtype, origin, size = forms[stored]
            whole = ChunkStorageMetadata(origin, size)
            entries[name] = TensorStorageMetadata(TensorProperties(dtype), size, [whole])
        for name in checkpoint.value_names:
            if not _dcp_would_drop(checkpoint, name):
                entries[name] = BytesStorageMetadata()
        return Metadata(
            entries, _KeyPaths(checkpoint), storage_meta=StorageMeta(self.checkpoint_id)
        )

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """Only now is the rank known, which is that in the group that dcp.load was given."""
        checkpoint = self._open = (
            Checkpoint(self.path, **self._options) if self._open is None else self._open
        )
        if checkpoint._rank_entries and self._options.get("rank") is None:
            checkpoint._list_entries(kwargs.get("rank"))
            vars(metadata).update(vars(self._describe(checkpoint)))

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        checkpoint, self._open = self._open, None
        with Checkpoint(self.path, **self._options) if checkpoint is None else checkpoint as source:
            trusted = (
                source.format == "dcp" if self._weights_only is None else not self._weights_only
            )
            blobs = [
                (item, _read_blob(source, item, planner, trusted))
                for item in plan.items
                if item.type == LoadItemType.BYTE_IO
            ]
            items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
            if _resolves_in_place(planner):
                _read_tensors(source, items, planner, self._progress)
            else:
                for item in items:
                    _read_tensors(source, [item], planner, None)
            for item, blob in blobs:
                planner.load_bytes(item, io.BytesIO(blob))
        return _finished(None)


def _read_tensors(
    checkpoint: Checkpoint, items: list[ReadItem], planner: LoadPlanner, progress: Progress
) -> None:
    batch, targets = Batch(checkpoint._handle), [planner.resolve_tensor(item) for item in items]
    indexes = [checkpoint._tensors[item.storage_index.fqn] for item in items]
    fits = all(item.lengths == it.shape for item, it in zip(items, targets, strict=True))
    if not (fits and batch.add_dense(indexes, [item.storage_offsets for item in items], targets)):
        for item, index, target in reversed([*zip(items, indexes, targets, strict=True)]):
            dtype = _core.tensor_info(batch.handle, index)[0]
            start, size = in_values(item.storage_offsets, dtype), in_values(item.lengths, dtype)
            reason = misfit(dtype, size, target := target.detach())
            if size != shape_of(target):
                raise ValueError(f"{checkpoint.path}: tensor {item.storage_index.fqn!r}: {reason}")
            # dcp.load converts between any two dtypes.
            (batch.add_staged if reason else batch.add)(index, start, size, target)
    batch.run(as_callback(progress))
    for item, target in zip(items, targets, strict=True):
        planner.commit_tensor(item, target.detach() if target.requires_grad else target)


def _read_blob(
    checkpoint: Checkpoint, item: ReadItem, planner: LoadPlanner, trusted: bool
) -> bytes:
    """A planner runs any code in a blob, so one that is not trusted is rebuilt and pickled anew."""
    name = item.storage_index.fqn
    if (
        trusted
        and (blob := _core.read_value(checkpoint._handle, checkpoint._values[name], True))
        is not None
    ):
        return blob
    like = getattr(planner, "state_dict", {}).get(item.dest_index.fqn)
    value = checkpoint._value(name, like, weights_only=True)
    if isinstance(value, Opaque):
        advice = "; if you trust it, give the Reader weights_only=False" if value.blob else ""
        raise ValueError(
            f"{checkpoint.path}: value {name!r} is not plain data{advice}: {value.text:.200}"
        )
    return to_blob(value)


class Writer(Stager, StorageWriter):
    """Writes a folder with one pack per rank for dcp.save and dcp.async_save.

    The folder's previous checkpoint stands until every rank has written and synced its pack.
    Under async_save it copies the state as a Saver does, into at most `staging` bytes.
    """

    def __init__(
        self,
        path: Path,
        *,
        compress: bool = False,
        staging: int | str | None = None,
        progress: Progress = None,
        **options: Unpack[WriteOptions],
    ) -> None:
        super().__init__(staging, options)
        self.path, self._compress, self._progress, self._options = path, compress, progress, options
        self._save_id = 0

    @property
    def checkpoint_id(self) -> str:
        return _core.clean_path(os.fsencode(self.path))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in os.fspath(checkpoint_id).removeprefix("s3://")

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self.path = checkpoint_id or self.path

    def storage_meta(self) -> StorageMeta:
        return StorageMeta(self.checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise ValueError("use_collectives=False: the ranks must commit their packs together")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        make_folder(self.path)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if not all(plan.usable for plan in plans):
            raise ValueError("a plan that was cached for another writer cannot be used")
        self._save_id = _core.new_save_id(os.fsencode(self.path))
        return [
            dataclasses.replace(plan, storage_data=(self._save_id, part))
            for part, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        _forget_cached_plans(planner)
        handover = self._take_handover()
        pack, results = Pack(self._compress, self._options), []
        paths = plan.planner_data if isinstance(plan.planner_data, Mapping) else {}
        for item in plan.items:
            data, name = planner.resolve_data(item), item.index.fqn
            nesting = spell_dcp_path(name, paths.get(name))
            stated = item.tensor_data
            if stated is None and isinstance(data, io.BytesIO):
                pack.add_value(name, nesting, Kind.PICKLED, None, data.getvalue())
                size = data.getbuffer().nbytes
            elif stated is None or not torch.is_tensor(data) or data.shape != stated.chunk.sizes:
                raise ValueError(
                    f"{self.checkpoint_id}: {name!r}: the planner's data is not what it planned"
                )
            else:
                borrowed = not _lies_in_state(data, item, planner)
                pack.add_tensor(name, nesting, data, stated.size, stated.chunk.offsets, borrowed)
                size = data.nbytes
            results.append(WriteResult(item.index, size, None))
        pack.check_empty()
        if handover:
            self._write_staged(pack, handover, self.path, *plan.storage_data).finish(self._progress)
        else:
            pack.write(self.path, self._progress, *plan.storage_data)
        return _finished(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        _core.commit(os.fsencode(self.path), self._save_id, len(results))


def _lies_in_state(data: torch.Tensor, item: WriteItem, planner: SavePlanner) -> bool:
    """Any other memory is the planner's, which may use it again for the next item."""
    if not isinstance(planner, DefaultSavePlanner):
        return False
    if type(planner) is DefaultSavePlanner:
        return True
    with contextlib.suppress(Exception):  # a planner may name items that the state lacks
        own = DefaultSavePlanner.lookup_object(planner, item.index)
        return bool(own.untyped_storage() is data.untyped_storage())
    return False


def _forget_cached_plans(planner: SavePlanner) -> None:
    """With enable_plan_caching, the next save would get this one's plans, and so its save id."""
    for cache in "_cached_save_plan", "_cached_all_plans":
        getattr(SavePlanner, cache, {}).pop(getattr(planner, "_cached_plans_key", None), None)
