"""Which destinations may share bytes, and so must be written one after another."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Footprint(NamedTuple):
    """The bytes of a strided array."""

    address: int
    run: int  # how many are adjacent
    steps: tuple[tuple[int, int], ...]  # how the run repeats: strides, ascending, with counts

    def end(self) -> int:
        return self.address + self.run + sum(stride * (n - 1) for stride, n in self.steps)


def footprint(address: int, width: int, shape: Sequence[int], strides: Sequence[int]) -> Footprint:
    steps = sorted(step for step in zip(strides, shape, strict=True) if step[0] and step[1] > 1)
    while steps and steps[0][0] == width:
        width *= steps.pop(0)[1]
    return Footprint(address, width, tuple(steps))


def clusters(starts: Sequence[int], ends: Sequence[int]) -> Iterator[list[int]]:
    """The positions of each set of two or more intervals that run into one another."""
    members: list[int] = []
    first = reach = 0
    for at in sorted(range(len(starts)), key=starts.__getitem__):
        if starts[at] >= reach:
            if members:
                yield sorted([first, *members])
                members = []
            first, reach = at, ends[at]
        elif starts[at] < ends[at]:
            members.append(at)
            reach = max(reach, ends[at])
    if members:
        yield sorted([first, *members])


def entangled(prints: dict[int, Footprint]) -> Iterator[list[int]]:
    """The keys of each set that may share bytes. No two sets do.

    Column blocks of one matrix interleave, but they are apart modulo the length of a row.
    """
    keys, all_prints = [*prints], [*prints.values()]
    for cluster in clusters([it.address for it in all_prints], [it.end() for it in all_prints]):
        members = {keys[at]: all_prints[at] for at in cluster}
        origin = min(it.address for it in members.values())
        if pitch := max((it.steps[-1][0] for it in members.values() if it.steps), default=0):
            folded = {
                key: Footprint((at - origin) % pitch, run, tuple(s for s in steps if s[0] != pitch))
                for key, (at, run, steps) in members.items()
            }
            if all(it.end() <= pitch for it in folded.values()):
                yield from entangled(folded)
                continue
        yield [*members]


def turns(prints: dict[int, Footprint]) -> dict[int, int | None]:
    """When to write each array so that the lowest key stands; None if another hides it wholly."""
    order: dict[int, int | None] = dict.fromkeys(prints)
    visible = {it: key for key, it in sorted(prints.items(), reverse=True)}
    order |= dict.fromkeys(visible.values(), 0)
    for keys in entangled({key: it for it, key in visible.items()}):
        order |= {key: turn for turn, key in enumerate(sorted(keys, reverse=True))}
    return order
