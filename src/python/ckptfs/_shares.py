"""Which of its entries each rank writes.

An entry that several ranks hold is written by one of them. They compare it first, since such
things as a generator's state have one name on every rank and differ. Each rank then writes its own
as NAME@rankN. A module's buffers may differ too, but a model needs a NAME, which is the
first rank's.
"""

from __future__ import annotations

import array
import collections
import functools
import hashlib
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import _core
from ._arguments import Dims
from ._arrays import (
    holds_its_values,
    instance_of,
    is_array,
    is_dtensor,
    is_torch,
    local_tensor,
    memory_of,
)
from ._batch import wait_for_pinned
from ._checkpoint import LazyTensor
from ._peers import Peers
from ._ranks import MARK, spell_savers
from ._shards import dtensor_parts, full_shape, is_sharded, own_chunks
from ._values import stored_forms

ROW = 64 << 10
SLICE = 32 << 20  # hashing takes twice this much of a GPU's memory

Key = tuple[str, Dims | None, Dims | None]


class Item(NamedTuple):
    """A value in its stored forms, a tensor, or one box of a sharded tensor."""

    name: str
    nesting: str
    content: Any
    shape: Dims | None = None  # of the whole, for a box
    start: Dims | None = None
    is_replica: bool = False  # its placements say that all who hold it hold the same

    @property
    def key(self) -> Key:
        return self.name, self.start, None if self.start is None else tuple(self.content.shape)

    @property
    def is_value(self) -> bool:
        return isinstance(self.content, tuple)


def items_of(name: str, nesting: str, entry: Any, ranks: int) -> Iterator[Item]:
    if isinstance(entry, LazyTensor):
        raise TypeError(
            f"tensor {name!r} is lazy, and a Saver snapshots only what is in memory: "
            "read it with .torch() or .numpy(), or use ckptfs.save"
        )
    if not is_sharded(entry):
        yield Item(name, nesting, entry if is_array(entry) else stored_forms(name, entry))
        return
    shape, placed = full_shape(entry), is_dtensor(entry)
    if placed and any(it.is_partial() for it in entry.placements):
        raise ValueError(f"tensor {name!r}: it has a pending reduction; redistribute it first")
    if placed and not entry.numel():
        yield Item(name, nesting, local_tensor(entry).new_empty(shape))
    spans = placed and entry.device_mesh.size() == ranks
    for start, part in dtensor_parts(entry) if placed else own_chunks(entry):
        yield Item(name, nesting, part, shape, start, spans)


@functools.cache
def multipliers(device: Any) -> Any:
    """The same on every rank."""
    torch = sys.modules["torch"]
    stream = bytearray(hashlib.shake_128().digest(2 * ROW))
    return torch.frombuffer(stream, dtype=torch.int64).to(device)


def summary_of(tensor: Any) -> Any:
    """Bytes that stand for a GPU's tensor: a hash of each 64 KiB, and the rest.

    The hash sums each word of 32 bits times a random one of 64. Two rows that differ in any way,
    be it only in order, agree with a chance of at most one in 2**32.
    """
    torch = sys.modules["torch"]
    flat = tensor.view(-1).view(torch.uint8)
    whole = len(flat) // ROW * ROW
    hashes = []
    for part in flat[:whole].split(SLICE) if whole else ():
        words = (part.clone() if part.storage_offset() % 4 else part).view(torch.int32)
        products = words.view(-1, ROW // 4) * multipliers(flat.device)
        hashes.append(products.sum(1).view(torch.uint8))
    return torch.cat([*hashes, flat[whole:]]) if hashes else flat


def hash_of(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def digests_of(items: list[Item]) -> array.array[int]:
    digests = array.array("Q", bytes(8 * len(items)))
    on_gpus: dict[Any, list[tuple[int, Any]]] = collections.defaultdict(list)
    wait_for_pinned([it.content for it in items if is_torch(it.content)])
    for i, item in enumerate(items):
        content = item.content
        if item.is_value:
            digests[i] = hash_of(repr(content).encode())
            continue
        digests[i] = hash_of(repr((content.dtype, content.shape, item.shape)).encode())
        if item.is_replica or not math.prod(content.shape):
            continue
        if not is_torch(content):
            digests[i] ^= hash_of(content.tobytes())
            continue
        content = content.detach()
        if not holds_its_values(content) or not content.is_contiguous():
            content = content.new_empty(content.shape).copy_(content).cpu()
        if content.is_cuda:
            on_gpus[content.device].append(
                (i, summary_of(content.as_strided([content.numel()], [1])))
            )
        else:
            digests[i] = _core.checksum(content.data_ptr(), content.nbytes, digests[i])
    for summaries in on_gpus.values():
        joined = sys.modules["torch"].cat([it for _, it in summaries]).cpu()
        at = joined.data_ptr()
        for i, summary in summaries:
            digests[i] = _core.checksum(at, len(summary), digests[i])
            at += len(summary)
    return digests


class Listed(NamedTuple):
    """What the ranks tell one another of an item, as long as it stays the same."""

    key: Key
    nbytes: int
    tie: Key  # of the first item with the same memory


def listing_of(items: Iterable[Item]) -> list[Listed]:
    firsts: dict[object, Key] = {}
    return [
        Listed(it.key, 0, it.key)
        if it.is_value
        else Listed(it.key, it.content.nbytes, firsts.setdefault(memory_of(it.content), it.key))
        for it in items
    ]


class Share(NamedTuple):
    """An item that other ranks hold too."""

    at: int  # among this rank's items
    first: tuple[int, int]  # a rank, and the place of its digest
    writer: tuple[int, int]


def holders_of(listings: list[list[Listed]]) -> dict[Key, list[int]]:
    holders: dict[Key, list[int]] = collections.defaultdict(list)
    for holder, listing in enumerate(listings):
        for it in listing:
            holders[it.key].append(holder)
    return holders


def shares_of(
    listings: list[list[Listed]], holders: dict[Key, list[int]], rank: int
) -> list[Share]:
    """The ranks that hold the same items divide them by size, and all come to the same result."""
    own = {it.key: i for i, it in enumerate(listings[rank]) if len(holders[it.key]) > 1}
    places: dict[tuple[Key, int], int] = {}
    described: dict[Key, Listed] = {}
    for holder, listing in enumerate(listings):
        for place, it in enumerate(it for it in listing if len(holders[it.key]) > 1):
            if it.key in own:
                places[it.key, holder] = place
                described.setdefault(it.key, it)
    loads: dict[tuple[int, ...], dict[int, int]] = {}
    writers: dict[tuple[tuple[int, ...], Key], int] = {}
    shares = []
    for it in sorted(described.values(), key=lambda it: -it.nbytes):
        ranks = tuple(holders[it.key])
        if (ranks, it.tie) not in writers:
            load = loads.setdefault(ranks, dict.fromkeys(ranks, 0))
            writers[ranks, it.tie] = least = min(load, key=load.__getitem__)
            load[least] += it.nbytes
        # Small things stay with the first, so that they keep their order.
        first, writer = ranks[0], writers[ranks, it.tie] if it.nbytes else ranks[0]
        shares.append(
            Share(own[it.key], (first, places[it.key, first]), (writer, places[it.key, writer]))
        )
    return sorted(shares)


def buffers_of(objects: Iterable[Any]) -> set[Any]:
    modules = (it for it in objects if instance_of(it, "torch.nn", "Module"))
    return {memory_of(buffer) for it in modules for buffer in it.buffers()}


class Sharing:
    """Keeps the division for as long as no rank's items change."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._listing: list[Listed] | None = None
        self._shares: list[Share] = []
        self._savers: dict[int, str] = {}  # of the whole entries that some ranks lack

    def _divide(self, items: list[Item]) -> None:
        peers, listing = self._peers, list[Listed]()

        def has_changed() -> bool:
            listing.extend(listing_of(items))
            return listing != self._listing

        if not any(peers.agree(has_changed)):
            return
        listings = peers.agree(lambda: listing)
        holders = holders_of(listings)
        self._listing, self._shares = listing, shares_of(listings, holders, peers.rank)
        self._savers = {
            at: spell_savers(map(peers.job_rank, holders[it.key]))
            for at, it in enumerate(items)
            if it.start is None and len(holders[it.key]) < peers.size
        }

    def own(self, items: list[Item], objects: Iterable[Any]) -> list[Item]:
        """What this rank is to write. Whole entries get their stored names in `items` too.

        A box that differs from the first holder's is renamed only in the result.
        """
        if self._peers.size == 1:
            return items
        self._divide(items)
        peers, shares = self._peers, self._shares
        digests = peers.agree(lambda: digests_of([items[it.at] for it in shares]))
        odd = {
            items[it.at].key
            for it, own in zip(shares, digests[peers.rank], strict=True)
            if own != digests[it.first[0]][it.first[1]]
        }
        buffers = buffers_of(objects) if odd else set()
        personal = {
            it.key
            for it in items
            if it.key in odd and it.start is None
            if it.is_value or memory_of(it.content) not in buffers
        }
        personal = personal.union(*peers.agree(lambda: personal))
        for at, savers in self._savers.items():
            items[at] = items[at]._replace(nesting=items[at].nesting + savers)
        chosen: list[Item | None] = [*items]
        for at, first, writer in shares:
            item, agrees = items[at], digests[writer[0]][writer[1]] == digests[first[0]][first[1]]
            if item.key in personal or item.key in odd:
                chosen[at] = own = item._replace(
                    name=f"{item.name}{MARK}{peers.job_rank(peers.rank)}"
                )
                items[at] = own if item.key in personal else item
            elif peers.rank != (writer if agrees else first)[0]:
                chosen[at] = None
        return [it for it in chosen if it]
