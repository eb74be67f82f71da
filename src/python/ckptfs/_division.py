"""Which rank of a group reads what. A pure function, so every rank comes to the same answer."""

import collections
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from ._arguments import Dims

# Storage is read in pages and frames, with short gaps between them, so less is never divided.
SMALL = 4 << 20
PIECE = 16 << 20
WINDOW = 128 << 20
ALIGN = 256


class Key(NamedTuple):
    """Names a tensor for the whole group."""

    view: bytes  # stands for the options that the rank has opened the checkpoint with
    tensor: int
    dtype: int
    itemsize: int


class Box(NamedTuple):
    start: Dims
    stop: Dims

    @property
    def size(self) -> Dims:
        return tuple(b - a for a, b in zip(*self, strict=True))

    def along(self, dim: int, start: int, stop: int) -> "Box":
        ends = zip(self, (start, stop), strict=True)
        return Box(*((*it[:dim], at, *it[dim + 1 :]) for it, at in ends))

    def meet(self, other: "Box") -> "Box | None":
        both = Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))
        return both if all(n > 0 for n in both.size) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        return tuple(slice(a - at, b - at) for a, b, at in zip(*self, outer.start, strict=True))


class Piece(NamedTuple):
    key: Key
    box: Box

    @property
    def nbytes(self) -> int:
        return math.prod(self.box.size) * self.key.itemsize


Wanted: TypeAlias = dict[Box, set[int]]  # the ranks that want each box of a tensor


class Window:
    """Pieces that one rank reads into one buffer, and sends together."""

    def __init__(self) -> None:
        self.pieces: list[tuple[Piece, int]] = []  # with their offsets
        self.nbytes = 0

    def add(self, piece: Piece) -> None:
        self.pieces.append((piece, self.nbytes))
        self.nbytes += -(-piece.nbytes // ALIGN) * ALIGN


def around(boxes: list[Box]) -> Box:
    starts, stops = (zip(*it, strict=True) for it in zip(*boxes, strict=True))
    return Box(tuple(map(min, starts)), tuple(map(max, stops)))


def slabs(key: Key, wanted: Wanted) -> Iterator[tuple[Box, set[int]]]:
    """Runs of rows, with the ranks that want any of each. A column costs as much as its rows."""
    whole = around([*wanted])
    if len(wanted) == 1 or Piece(key, whole).nbytes <= SMALL:
        yield whole, set().union(*wanted.values())
        return
    waiting, held = sorted(wanted, reverse=True), list[Box]()
    for start, stop in itertools.pairwise(sorted({end[0] for box in wanted for end in box})):
        while waiting and waiting[-1].start[0] == start:
            held.append(waiting.pop())
        if held := [box for box in held if box.stop[0] > start]:
            yield around(held).along(0, start, stop), set().union(*(wanted[it] for it in held))


def cut(piece: Piece, dim: int = 0) -> Iterator[Piece]:
    if piece.nbytes <= PIECE:
        yield piece
        return
    key, box = piece
    step = max(PIECE * box.size[dim] // piece.nbytes, 1)
    for at in range(box.start[dim], box.stop[dim], step):
        yield from cut(Piece(key, box.along(dim, at, min(at + step, box.stop[dim]))), dim + 1)


def divide(wants: dict[Key, Wanted], own: int) -> tuple[list[Piece], dict[int, list[Window]]]:
    """What only rank `own` wants, and the windows that each rank reads for several.

    Ranks that want the same take equal runs of it, so that each reads long ranges.
    """
    alone: list[Piece] = []
    shared: dict[tuple[int, ...], list[Piece]] = collections.defaultdict(list)
    for key in sorted(wants):
        for box, ranks in slabs(key, wants[key]):
            if len(ranks) > 1:
                shared[tuple(sorted(ranks))] += cut(Piece(key, box))
            elif own in ranks:
                alone.append(Piece(key, box))
    windows: dict[int, list[Window]] = collections.defaultdict(lambda: [Window()])
    for readers, pieces in shared.items():
        sizes = [piece.nbytes for piece in pieces]
        total = sum(sizes)
        for piece, size, end in zip(pieces, sizes, itertools.accumulate(sizes), strict=True):
            its = windows[readers[(2 * end - size) * len(readers) // (2 * total)]]
            if its[-1].nbytes + size > WINDOW:
                its.append(Window())
            its[-1].add(piece)
    return alone, dict(sorted(windows.items()))
