"""Runs cases in order: makes their files, sets the caches, starts the processes, notes results."""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import time

import common

from board import ceilings, child, schedule
from board.figures import SUSTAINED_SECONDS, Figures
from board.savers import FORMATS

# A peer further behind the best than this is not run again. Runs from or to the disk take long, and
# only the leader's are repeated; whoever then takes the lead gets its repeats too.
CLOSE_ENOUGH = {"warm": 1.25, "held": 1.25, "again": 1.25, "cold": 1, "save": 1}
SLOW_SECONDS = 3  # nor is a peer that takes this long with warm files


class Session(common.Results):
    def __init__(self, args, models, folders):
        super().__init__(args.out)
        self.args, self.models, self.folders = args, models, folders
        self.figures, self.leaving, self.began = Figures(), [], time.monotonic()

    def write(self, kind, **fields):
        super().write(kind, **fields)
        self.figures.add({"kind": kind, **fields})

    def say(self, text):
        print(f"[{time.monotonic() - self.began:4.0f} s] {text}", flush=True)

    def time_left(self):
        return self.args.budget - (time.monotonic() - self.began)

    def note_ceiling(self, name, speed, **where):
        self.write("ceiling", name=name, speed=speed, **where)
        self.say(f"{name} ceiling: {speed / 1e9:.2f} GB/s")

    def note_failure(self, case, reason):
        self.write("failure", scene=case.scene, who=case.who, reason=reason)
        self.say(f"{case.scene}: {case.who}: FAILED: {reason}")

    def folder(self, model, format):
        root = self.folders["tmpfs" if format == "tmpfs" else "disk"]
        return root / f"{model}-{self.models[model].nbytes}-{format}"

    def await_leavers(self):
        while self.leaving:
            self.leaving.pop().join(30)

    @contextlib.contextmanager
    def children(self, jobs):
        """The processes take a while to give back their memory, which overlaps the next start."""
        deadline = time.monotonic() + min(self.args.timeout, self.time_left())
        started = [child.Child(steps, deadline, self.args.verbose) for steps in jobs]
        try:
            self.await_leavers()
            yield started
        finally:
            for one in started:
                one.process.kill()
                self.leaving.append(one.process)

    def describe_device(self):
        with self.children([child.describe_steps()]) as (probe,):
            return probe.receive()

    def race(self, jobs, prepare, daemon):
        """Starts the jobs' clocks together, and checks only when all have stopped."""

        def step(children):
            for one in children:
                one.resume()
            return [one.receive() for one in children]

        def daemon_reads():
            return common.proc_field("io", "read_bytes", daemon.pid) if daemon else 0

        with self.children(jobs) as children:
            prepare()
            for one in children:
                one.receive()
            before, busy_before = daemon_reads(), ceilings.busy_seconds(self.folders["disk"])
            runs = step(children)
            busy_after = ceilings.busy_seconds(self.folders["disk"])
            disk_bytes = sum(run["disk_bytes"] for run in runs) + daemon_reads() - before
            result = runs[0] | step(children)[0] | {"disk_bytes": disk_bytes}
        seconds = max(run["ended"] for run in runs) - min(run["began"] for run in runs)
        seconds = result.pop("reported", seconds)
        if busy_before is not None and busy_after - busy_before > SUSTAINED_SECONDS:
            result["disk_busy"] = (busy_after - busy_before) / seconds
        del result["began"], result["ended"]
        result["peak_bytes"] = max(run["peak_bytes"] for run in runs)
        if daemon:
            result["daemon_bytes"] = common.proc_field("status", "VmHWM", daemon.pid) << 10
        return seconds, result

    def least_bytes(self, case):
        model = self.models[case.scene.model]
        if case.scene.state in ("warm", "held", "again"):  # what crosses PCIe
            return (
                model.nbytes
                // model.stored.itemsize
                * 2
                // (1 if case.scene.together else case.scene.ways)
            )
        stored = common.size_of(self.folder(case.scene.model, case.format))
        return model.bytes_to_read(case.scene) * stored // model.nbytes

    def note_run(self, case, seconds, details):
        fields = {"seconds": seconds, "least_bytes": self.least_bytes(case), **details}
        fields["model_bytes"] = self.models[case.scene.model].nbytes
        self.write("run", scene=case.scene, who=case.who, **fields)
        self.say(f"{case.scene}: {case.who}: {seconds:.3f} s; {common.describe(details)}")

    def save(self, case):
        model, source = case.scene.model, FORMATS[case.format].source
        folder, source = self.folder(model, case.format), source and self.folder(model, source)
        if source and not source.exists():
            raise child.RunError("its source was not made")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        steps = child.save_steps(case, self.models[model], folder, source)
        try:
            self.note_run(case, *self.race([steps], lambda: None, None))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    @contextlib.contextmanager
    def reachable(self, case, path):
        """Yields the path to load from, and a fresh daemon if the case goes through a mount."""
        if "mount" not in case.options:
            yield path, None
            return
        point = self.folders["disk"] / "mount"
        options = [f"{key}={value}" if value else key for key, value in case.settings.items()]
        environment = os.environ | case.environment
        with common.mounted(path, point, *options, env=environment) as daemon:
            yield point, daemon

    def load(self, case):
        folder = self.folder(case.scene.model, case.format)
        if not folder.exists():
            raise child.RunError("its files were not made")
        sequence = [case]
        if case.scene.state == "again":
            sequence = [case.scene._replace(state="cold").by(case.who)]
            sequence += [case] * self.args.repeats["again"]
        elif case.scene.state == "held":
            sequence *= self.args.repeats["held"]
        model = self.models[case.scene.model]
        with self.reachable(case, folder / FORMATS[case.format].file) as (path, daemon):
            held = {"held_bytes": hold(path)} if case.scene.state == "held" else {}
            for one in sequence:
                jobs = [child.load_steps(one, model, r, folder, path) for r in one.scene.ranks]
                prepare = CACHE_SETTERS.get(one.scene.state, lambda _: None)
                seconds, details = self.race(jobs, lambda p=prepare: p(folder), daemon)
                self.note_run(one, seconds, details | held)

    def deserves_run(self, case, turn):
        state, got = case.scene.state, self.figures
        if case in got.failures or len(got.runs.get(case, [])) > turn:
            return False
        if turn == 0:
            return True
        if not got.has(case) or len(got.runs[case]) >= self.args.repeats[state]:
            return False
        if state == "cold" and case.scene.together:  # its target is a count of bytes
            return False
        if state == "warm" and not case.is_ours and got.seconds(case) > SLOW_SECONDS:
            return False
        saves = [
            c for c in got.runs if (c.scene.model, c.scene.state) == (case.scene.model, "save")
        ]
        best = case if case.is_ours else got.fastest(saves if state == "save" else [case])
        return got.seconds(case) <= CLOSE_ENOUGH[state] * got.seconds(best)

    def attempt(self, case):
        if schedule.run_seconds(case, self.models[case.scene.model]) > self.time_left():
            if not self.figures.has(case):
                self.note_failure(case, "out of time")
            return
        try:
            (self.save if case.scene.state == "save" else self.load)(case)
        except (child.RunError, AssertionError, OSError, subprocess.SubprocessError) as error:
            self.note_failure(case, " ".join(str(error).split())[-400:] or repr(error))

    def measure_disk(self, name, measure, folder, **where):
        """Disks drift, so each file that we read is probed just before its loads."""
        if (name == "write" and name in self.figures.ceilings) or self.time_left() < 10:
            return
        self.await_leavers()
        self.note_ceiling(name, measure(folder, 0.02 if self.args.tiny else 3), **where)

    def run_file(self, cases, wanted_ceilings, timed_saves):
        """Runs the cases that share one model in one format. Repeats take turns."""
        folder = self.folder(cases[0].scene.model, cases[0].format)
        for state, members in itertools.groupby(cases, lambda case: case.scene.state):
            group, turns = list(members), 3 * self.args.repeats[state]
            if state == "save" and not timed_saves.intersection(group):
                turns = 0 if folder.exists() else 1
            elif state == "save" and "write" in wanted_ceilings:
                self.measure_disk("write", ceilings.write_speed, self.folders["disk"])
            on_disk = cases[0].format != "sparse" and folder.exists()
            ours = any(case.is_ours for case in group)
            if state == "cold" and "read" in wanted_ceilings and on_disk and ours:
                files = cases[0].scene.model, cases[0].format
                self.measure_disk("read", ceilings.read_speed, folder, files=files)
            for turn, case in itertools.product(range(turns), group):
                if self.deserves_run(case, turn):
                    self.attempt(case)

    def run(self, cases, wanted_ceilings, timed_saves):
        """Deletes each file once no later case needs it, so that two at most share the disk."""
        files = [list(g) for _, g in itertools.groupby(cases, lambda c: (c.scene.model, c.format))]
        made = set()
        for index, group in enumerate(files):
            self.run_file(group, wanted_ceilings, timed_saves)
            made.add((group[0].scene.model, group[0].format))
            needed = {(g[0].scene.model, FORMATS[g[0].format].source) for g in files[index + 1 :]}
            for model, format in made - needed:
                if format not in self.args.keep:
                    shutil.rmtree(self.folder(model, format), ignore_errors=True)
            made &= needed
        self.await_leavers()


def hold(point):
    """Has a mount's daemon hold its checkpoint, and returns the bytes that this takes."""
    common.run_timed([common.CKPTFS, "warm", point])
    status = subprocess.check_output([common.CKPTFS, "status", "--json", point])
    return json.loads(status)["held"]


CACHE_SETTERS = {"cold": common.make_cold, "warm": common.make_warm}
