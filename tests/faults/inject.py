"""Environments in which a program's calls fail. shim.c lists the switches."""

import itertools
import os

from support import BUILD

SHIM = BUILD / "tests" / "faults" / "shim.so"


def faulty(base=os.environ, **switches):
    """`base` with the shim loaded: faulty(call="write", at=3, errno=errno.ENOSPC, path=folder)."""
    assert SHIM.exists(), f"{SHIM} has not been built"
    return {
        **base,
        "LD_PRELOAD": f"{SHIM} {base.get('LD_PRELOAD', '')}".strip(),
        "ASAN_OPTIONS": f"{base.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
        **{f"FAULT_{name.upper()}": str(value) for name, value in switches.items()},
    }


def sweep(folder, base=os.environ, **switches):
    """Yields environments that fail call 1, 2, 3... until a run makes fewer calls than that."""
    report = folder / "fault-reached"
    for at in itertools.count(1):
        report.unlink(missing_ok=True)
        print(at, end=" ")  # shown only when the test fails
        yield faulty(base, at=at, report=report, **switches)
        if not report.exists():
            assert at > 1, "the program made no such call"
            return
