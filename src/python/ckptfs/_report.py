"""How a load went, and the sum of several."""

import operator
from typing import NamedTuple

from ._arguments import Callback

UPDATED = "updated in place"  # as the library words it


class Report(NamedTuple):
    """How a load went."""

    bytes: int
    disk_bytes: int
    page_cache_bytes: int
    cache_bytes: int
    seconds: float
    way: str
    fallback: str


class Tally:
    """Reports loads that follow one another as one."""

    def __init__(self, progress: Callback | None) -> None:
        self._progress, self._before, self._total = progress, 0, 0
        self.report = Report(0, 0, 0, 0, 0.0, "", "")

    def callback(self) -> Callback | None:
        """For the next load."""
        progress, self._before = self._progress, self._total
        if progress is None:
            return None

        def advance(done: int, total: int) -> object:
            self._total = self._before + total
            return progress(self._before + done, self._total)

        return advance

    def add(self, report: Report) -> None:
        """The way is that of the larger part, and says if any part was updated in place."""
        sums = map(operator.add, self.report[:-2], report[:-2])
        larger = report if report.bytes >= self.report.bytes else self.report
        way = larger.way
        if UPDATED in self.report.way + report.way and UPDATED not in way:
            way += f", {UPDATED}"
        self.report = Report._make([*sums, way, larger.fallback])
