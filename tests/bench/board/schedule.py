"""The order of the cases, and a guess at what they cost."""

from board.case import Case
from board.goals import ROWS, save_of
from board.savers import FORMATS

STATES = ["save", "warm", "held", "again", "cold"]  # a file just written is warm already
PROCESS_SECONDS = 0.8


def cases_for(rows, extra, wanted):
    """The rows' cases that are `wanted`, in order, each file's save before its loads."""
    goals = [goal for row in rows for goal in ROWS.get(row, [])]
    cases = [case for goal in goals for case in goal.cases if wanted(case.who)]
    cases += [Case(goal.case.scene, who) for goal in goals for who in extra]
    cases = [c for c in cases if c.scene.state != "save" or c.name == FORMATS[c.format].writer]
    files = {(case.scene.model, case.format) for case in cases}
    files |= {(model, FORMATS[format].source) for model, format in files if FORMATS[format].source}
    saved = {(case.scene.model, case.format) for case in cases if case.scene.state == "save"}
    cases += [save_of(*file) for file in files - saved]
    models = [case.scene.model for case in cases]

    def position(case):
        return (
            models.index(case.scene.model),
            list(FORMATS).index(case.format),
            STATES.index(case.scene.state),
            case.scene.together,
            case.scene.ways,
            not case.is_ours,
        )

    return sorted(dict.fromkeys(cases), key=position)


def ceilings_for(rows, cases):
    goals = [goal for row in rows for goal in ROWS.get(row, [])]
    return {goal.ceiling for goal in goals if goal.case in cases}


def run_seconds(case, model):
    """One run, on a disk that reads 3 GB/s and writes 0.9."""
    state = case.scene.state
    if case.format == "sparse":
        speed = 40
    elif state == "save":
        speed = 4 if case.format == "tmpfs" else 0.8
    elif case.name == "dcp.load":
        speed = 1.3
    elif state == "cold":
        speed = 2.8 if case.is_ours else 2
    else:
        speed = 40 if case.is_ours else 9
    size = model.bytes_to_read(case.scene) if case.is_ours else model.nbytes
    return PROCESS_SECONDS + len(model.shapes) * 5e-5 + size / speed / 1e9


def total_seconds(cases, models, repeats):
    """Counts repeats of all our cases, and of one peer in each scene."""
    total, scenes = 0, set()
    for case in cases:
        model, state = models[case.scene.model], case.scene.state
        repeated = case.is_ours or case.scene not in scenes
        total += run_seconds(case, model) * (repeats[state] if repeated else 1)
        if state == "again":
            total += run_seconds(case.scene._replace(state="cold").by(case.who), model)
        if not case.is_ours:
            scenes.add(case.scene)
    return total
