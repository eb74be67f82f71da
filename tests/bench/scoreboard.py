#!/usr/bin/env python3
"""Measures the hardware's ceilings, then ckptfs beside other loaders, and checks every byte.

  scoreboard.py all --out results.jsonl          everything; --plan tells how long it will take
  scoreboard.py warm dcp-warm --layers 8 --only ckptfs --try 'ckptfs[threads=8,block_size=512K]'
  scoreboard.py --from results.jsonl --markdown tables.md --chart chart.svg

The clock runs from a path until the preallocated tensors are filled and the device is idle, in a
fresh process each time. Cold is in no cache, warm is in the page cache. board/goals.py defines
the rows, and peers.txt lists the packages to install.

A contender is NAME or NAME[OPTION,...]. Ours are ckptfs (the C library), ioctl, command, view
(safetensors on a mount's files), and Python's load_into, load, stream and dcp.Reader. An option is
one of the loader's own, VARIABLE=VALUE for its environment, alloc=expandable|async|vmm|cupy, or
`mount`, which sends the other options to a fresh daemon.

The exit status is 1 if ckptfs failed or gave a wrong byte. A missed target is only reported.
"""

import contextlib
import importlib.metadata
import json
import math
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import common
from board import report, schedule
from board.figures import Figures
from board.goals import GROUPS, ROWS, SCRIPTS
from board.loaders import LOADERS
from board.models import all_models
from board.session import Session

HERE = Path(__file__).resolve().parent
SCRIPT_RUNS = 3  # a whole script may take this many times --timeout


def parse():
    parser = common.common_options(__doc__)
    add, names = parser.add_argument, [*ROWS, *SCRIPTS, *GROUPS]
    add("rows", nargs="*", metavar="ROW", help=", ".join(names))
    add("--cold-repeat", type=int, default=3, help="runs for each median of cold loads")
    add("--save-repeat", type=int, default=3, help="runs for each median of saves")
    add("--only", default="", metavar="REGEX", help="run just the contenders that match")
    add("--skip", metavar="REGEX", help="leave out the contenders and scripts that match")
    add("--try", dest="extra", nargs="+", default=[], metavar="WHO", help="add contenders")
    add("--budget", type=float, default=math.inf, help="start nothing that would end later (s)")
    add("--timeout", type=float, default=120, help="for one run, in seconds")
    add("--tmpfs", default="/dev/shm", help="a folder in memory")
    add("--keep", default="", metavar="FORMAT,...", help="leave these files for the next run")
    add("--plan", action="store_true", help="estimate the time, and stop")
    add("--verbose", action="store_true", help="show what the loaders print")
    add("--from", dest="earlier", nargs="+", default=[], metavar="FILE", help="earlier results")
    add("--markdown", type=Path, help="write the tables to this file")
    add("--chart", type=Path, help="draw the headline rows in this SVG file")
    args = parser.parse_args()
    unknown = [row for row in args.rows if row not in names]
    unknown += [who for who in args.extra if who.partition("[")[0] not in LOADERS]
    if unknown or not (args.rows or args.earlier):
        parser.error(f"unknown: {' '.join(unknown)}" if unknown else "name a row, or use --from")
    args.rows = list(dict.fromkeys(row for name in args.rows for row in GROUPS.get(name, [name])))
    if args.skip:
        args.rows = [it for it in args.rows if not (it in SCRIPTS and re.search(args.skip, it))]
    args.keep = re.findall(r"[^,]+", args.keep)
    args.layers = common.depth(args)
    args.repeats = dict.fromkeys(["warm", "held", "again"], args.repeat)
    args.repeats |= {"cold": args.cold_repeat, "save": args.save_repeat}
    return args


def versions():
    found = {}
    peers = re.findall(r"^[\w-]+", (HERE / "peers.txt").read_text(), re.MULTILINE)
    for name in ["torch", "transformers", "vllm", *peers]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


@contextlib.contextmanager
def work_folder(parent, keep):
    if keep:
        folder = Path(parent, "ckptfs-scoreboard")
        folder.mkdir(exist_ok=True)
        yield folder.resolve()
    else:
        with tempfile.TemporaryDirectory(prefix="ckptfs-scoreboard-", dir=parent) as folder:
            yield Path(folder).resolve()


def run_script(session, name):
    """The engines' scripts share their models. A bucket's files lie in memory."""
    args, disk = session.args, session.folders["disk"]
    with tempfile.NamedTemporaryFile("r") as out:
        command = ["timeout", str(SCRIPT_RUNS * args.timeout), sys.executable, HERE / f"{name}.py"]
        command += [f"--out={out.name}", f"--repeat={args.repeat}", f"--layers={args.layers}"]
        command += ["--dir", session.folders["tmpfs"] if name == "buckets" else disk]
        command += ["--tiny"] * args.tiny
        command += ["--models", disk / "models"] * (name in GROUPS["engines"])
        session.say(name)
        status = subprocess.run(command, check=False).returncode
        for line in out:
            session.write(**json.loads(line))
    if status:
        session.failed(name, "ckptfs", f"{name}.py ended with status {status}")


def measure(args, models, cases):
    with work_folder(args.dir, args.keep) as disk, work_folder(args.tmpfs, args.keep) as tmpfs:
        session = Session(args, models, {"disk": disk, "tmpfs": tmpfs})
        found = session.describe_device()
        session.write(
            "machine",
            device=found["device"],
            cores=len(os.sched_getaffinity(0)),
            linux=platform.release(),
            versions=versions(),
            layers=args.layers,
            rows=args.rows,
        )
        for name, speed in found.get("links", {}).items():
            session.note_ceiling(name, speed)
        if "links" not in found:
            cases = [case for case in cases if not case.needs_gpu]
        for name in args.rows:
            if name in SCRIPTS and session.time_left() > 0:
                run_script(session, name)
        judged = {case for row in args.rows for goal in ROWS.get(row, []) for case in goal.cases}
        session.run(cases, schedule.ceilings_for(args.rows, cases), judged)
    return session.figures


def plan(args, models):
    def wanted(who):
        return re.search(args.only, who) and not (args.skip and re.search(args.skip, who))

    def cost(rows):
        cases = schedule.cases_for(rows, args.extra, wanted)
        return schedule.total_seconds(cases, models, args.repeats)

    alone = ", ".join(f"{row} {cost([row]):.0f}" for row in args.rows if row in ROWS)
    if alone:
        print(f"Estimated seconds: {cost(args.rows):.0f} together; alone {alone}", flush=True)
    return schedule.cases_for(args.rows, args.extra, wanted)


def has_fault(figures):
    ours = [why for case, why in figures.failures.items() if case.is_ours]
    ours += [
        line["reason"]
        for line in figures.others
        if line.get("who") == "ckptfs" and "reason" in line
    ]
    return any(why != "out of time" for why in ours)


def main():
    args = parse()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    runs = Figures.read(args.earlier)
    if args.rows:
        models = all_models(args.layers, args.tiny)
        cases = plan(args, models)
        if args.plan:
            return 0
        runs.append(measure(args, models, cases))
    print("", *report.summary(report.latest_verdicts(runs)), sep="\n")
    print("Ceilings:", report.ceilings(runs[-1]))
    for case, reason in runs[-1].failures.items():
        print(f"failed: {case.scene}: {case.who}: {reason[:160]}")
    if args.markdown:
        args.markdown.write_text(report.markdown(runs))
    if args.chart:
        args.chart.write_text(report.chart(runs))
    return int(bool(args.rows) and has_fault(runs[-1]))


if __name__ == "__main__":
    sys.exit(main())
