"""What one run of the scoreboard measured, and how that compares with the goals."""

import collections
import json
import statistics
from pathlib import Path

from common import make_verdict

from board.case import Case, Scene
from board.goals import ROWS

SEEN_IN = {"read": ("cold", "disk_bytes"), "write": ("save", "file_bytes")}
SUSTAINED_SECONDS = 0.5


class Figures:
    def __init__(self):
        self.machine, self.rows, self.ceilings, self.others = {}, [], {}, []
        self.probes = {}  # by the ceiling's name, the model and the format
        self.runs, self.failures = collections.defaultdict(list), {}

    @classmethod
    def read(cls, paths):
        """One Figures for each run in the files: a ratio never spans two runs."""
        found = []
        for path in paths:
            for line in map(json.loads, Path(path).read_text().splitlines()):
                if line["kind"] == "machine" or not found:
                    found.append(cls())
                found[-1].add(line)
        return found

    def add(self, line):
        if line["kind"] == "machine":
            self.machine, self.rows = line, line["rows"]
        elif line["kind"] == "ceiling":
            self.ceilings[line["name"]] = max(line["speed"], self.ceilings.get(line["name"], 0))
            if "files" in line:
                self.probes[line["name"], *line["files"]] = line["speed"]
        elif "scene" not in line:
            self.others.append(line)
        elif line["kind"] == "run":
            self.runs[Case(Scene(*line["scene"]), line["who"])].append(line)
        else:
            self.failures[Case(Scene(*line["scene"]), line["who"])] = line["reason"]

    def has(self, case):
        """A failure in any run, such as a wrong byte, voids the others."""
        return case in self.runs and case not in self.failures

    def values(self, case, key):
        if not self.has(case):
            raise LookupError(case)
        return [run[key] for run in self.runs[case]]

    def seconds(self, case):
        return statistics.median(self.values(case, "seconds"))

    def most(self, case, key):
        return max(self.values(case, key))

    def fastest(self, rivals):
        """The best peer in the rivals' scenes, where the command line may have added some."""
        scenes = {case.scene for case in rivals}
        peers = [c for c in self.runs if c.scene in scenes and not c.is_ours and self.has(c)]
        return sorted(peers, key=self.seconds)[0]

    def ceiling(self, name, of=None):
        """The probe's speed, unless a contender's median was better: on a case's files, or any."""
        files = (of.scene.model, of.format) if of and name == "read" else None
        state, key = SEEN_IN.get(name, (None, None))
        seen = [
            statistics.median(run[key] / run["seconds"] for run in runs)
            for case, runs in self.runs.items()
            if case.scene.state == state
            and files in (None, (case.scene.model, case.format))
            and case.format not in ("tmpfs", "sparse")
            and min(run["seconds"] for run in runs) >= SUSTAINED_SECONDS
        ]
        return max([self.probes[name, *files] if files else self.ceilings[name], *seen])

    def least_bytes(self, case):
        """The bytes that the case cannot avoid moving through its bottleneck."""
        return self.most(case, "least_bytes")

    def verdict(self, row, goal):
        try:
            verdict = make_verdict(row, goal.what, goal.figure(self), **goal.target)
        except LookupError:
            return None
        if verdict["met"] is False and goal.excuse:
            excused = self.verdict(row, goal.excuse)
            verdict["target"] += ", or 90% of the disk"
            verdict["met"] = bool(excused and excused["met"])
        verdict |= {"case": goal.case, "seconds": self.seconds(goal.case)}
        if goal.rivals:
            peer = self.fastest(goal.rivals)
            verdict |= {"peer": peer.name, "peer_seconds": self.seconds(peer)}
        return verdict

    def verdicts(self):
        found = [self.verdict(row, goal) for row in self.rows for goal in ROWS.get(row, [])]
        return [v for v in found if v] + [v for v in self.others if v["kind"] == "verdict"]
