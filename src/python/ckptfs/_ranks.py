"""The entries that ranks saved differently under one name, which are listed as NAME@rankN."""

import functools
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

MARK = "@rank"
SAVERS = re.compile(rb"@([0-9]{1,20}(?:,[0-9]{1,20})*)/([0-9]{1,20})\Z")


class Savers(NamedTuple):
    """Of an entry that some of a save's ranks lack."""

    ranks: frozenset[int]
    world_size: int


@functools.lru_cache(maxsize=256)
def savers_of(nesting: bytes | None) -> Savers | None:
    found = SAVERS.search(nesting or b"")
    return found and Savers(frozenset(map(int, found[1].split(b","))), int(found[2]))


def spell_savers(ranks: Iterable[int]) -> str:
    """What ends the nesting of an entry that only these ranks of the job have."""
    return f"@{','.join(map(str, ranks))}/{sys.modules['torch.distributed'].get_world_size()}"


def current_rank() -> int:
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else 0


def own_entries(rank: int, *tables: dict[str, int]) -> dict[str, str | None]:
    """Renames this rank's NAME@rankN to NAME, and drops those of the other ranks.

    A rank that saved none finds no NAME, and sees them all as they are listed. A NAME that is
    listed beside them is a module's buffer or from an older pack, and serves ranks with no entry.

    Returns the listed name that has each changed name's key path; None for another rank's entry.
    """
    sources: dict[str, str | None] = {}
    if not any(MARK in "".join(table) for table in tables):
        return sources
    own = str(rank)
    groups: dict[str, dict[str, dict[str, int]]] = {}
    for table in tables:
        for listed in table:
            name, mark, number = listed.rpartition(MARK)
            if mark and number.isdecimal():
                groups.setdefault(name, {})[number] = table
    for name, group in groups.items():
        listed_too = any(name in table for table in tables)
        if not listed_too and len(group) == 1:
            continue
        if not listed_too and own not in group:
            sources |= dict.fromkeys(f"{name}{MARK}{number}" for number in group)
            continue
        sources[name] = name if listed_too else f"{name}{MARK}{own}"
        for number, table in group.items():
            index = table.pop(f"{name}{MARK}{number}")
            if number == own:
                table[name] = index
    return sources
