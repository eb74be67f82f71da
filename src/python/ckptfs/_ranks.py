"""The values and scalars that each rank saved under one name, which are listed as NAME@rankN."""

import sys

MARK = "@rank"


def current_rank() -> int:
    dist = sys.modules.get("torch.distributed")
    return dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else 0


def own_entries(indexes: dict[str, int], rank: int | None) -> dict[str, int]:
    """Points each NAME at this rank's entry, if it has one, and drops every NAME@rankN."""
    if MARK not in "".join(indexes):
        return indexes
    own = str(current_rank() if rank is None else rank)
    for listed in [*indexes]:
        name, mark, number = listed.rpartition(MARK)
        if mark and number.isdecimal() and name in indexes:
            index = indexes.pop(listed)
            if number == own:
                indexes[name] = index
    return indexes
