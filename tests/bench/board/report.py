"""Turns figures into a table for the terminal, Markdown for the manual, and a chart."""

from html import escape

from common import MIB, verdict_cells

# The chart's rows. Those of scripts name our contender, and the other with a label for it.
SCRIPT_HEADLINES = {
    "vLLM, Llama": ("vllm-llama-warm", "ckptfs", "auto", "vLLM's default"),
    "from_pretrained, Llama": ("pretrained-llama-warm", "ckptfs", "transformers", "transformers"),
}
HEADLINES = {
    "warm": "safetensors",
    "compressed-warm": "compressed pack",
    "moe-warm": "mixture of experts",
    "tp4-warm": "one rank of four",
    "dcp-warm": "DCP, saved by 8 ranks",
    "cold": "safetensors, from disk",
    "compressed-cold": "compressed pack, from disk",
}


def latest_verdicts(runs):
    """For each figure, the last run that has it; a row's figures stay together."""
    found = {(v["row"], v.get("case"), v["what"]): v for run in runs for v in run.verdicts()}
    rows = list(dict.fromkeys(row for row, _, _ in found))
    return sorted(found.values(), key=lambda verdict: rows.index(verdict["row"]))


def figure(verdict):
    _, what, value, _, _ = verdict_cells(verdict)
    return f"{value} {what}" if "case" in verdict else f"{what}: {value}"


def summary(verdicts):
    """A line for each contender in each row."""
    groups = {}
    for v in verdicts:
        groups.setdefault((v["row"], v.get("case")), []).append(v)
    for (row, case), group in groups.items():
        figures = []
        for v in group:
            text = figure(v).replace("as fast as ", "")
            if "peer" in v:
                text = text.replace("the best peer", f"{v['peer']} {v['peer_seconds']:.3f} s")
            outcome = {True: " met", False: f" MISSED ({v['target']})", None: ""}[v["met"]]
            figures.append(text + outcome)
        if case:
            scenes = {c.scene for r, c in groups if r == row and c}
            who = f"{case.who}, {case.scene}" if len(scenes) > 1 else case.who
            yield f"{row:21} {who:23} {v['seconds']:7.3f} s  {'; '.join(figures)}"
        else:
            yield from (f"{row:21} {text}" for text in figures)


def verdict_table(verdicts):
    yield "Row", "Case", "Contender", "Time", "Best peer", "Figure", "Target", "Result"
    for v in verdicts:
        row, _, _, *outcome = verdict_cells(v)
        ours = (str(v["case"].scene), v["case"].who, f"{v['seconds']:.3f} s") if "case" in v else ()
        peer = f"{v['peer_seconds']:.3f} s {v['peer']}" if "peer" in v else ""
        yield row, *(ours or [""] * 3), peer, figure(v), *outcome


def time_table(run):
    figures = "Median", "Runs", "Range", "Read from disk", "Disk busy", "Memory added", "Notes"
    yield "Case", "Contender", *figures

    def cells(seconds, times, line):
        span = f"{min(times):.3f}-{max(times):.3f}" if len(times) > 1 else ""
        disk = f"{line['disk_bytes'] / 1e9:.2f} GB" if "disk_bytes" in line else ""
        peak = f"{line['peak_bytes'] / MIB:.0f} MiB" if "peak_bytes" in line else ""
        busy = f"{line['disk_busy']:.0%}" if "disk_busy" in line else ""
        return f"{seconds:.3f} s", str(len(times)), span, disk, busy, peak, line.get("way", "")

    for case in sorted(dict.fromkeys([*run.runs, *run.failures]), key=lambda case: case.scene):
        if run.has(case):
            times = run.values(case, "seconds")
            yield str(case.scene), case.who, *cells(run.seconds(case), times, run.runs[case][-1])
        else:
            yield str(case.scene), case.who, *[""] * 6, f"failed: {run.failures[case]}"
    for line in run.others:
        if line["kind"] == "time":
            yield line["row"], line["who"], *cells(line["seconds"], line["runs"], line)
        elif line["kind"] == "failure":
            yield line["row"], line["who"], *[""] * 6, f"failed: {line['reason']}"


def without_empty_columns(table):
    return list(zip(*(c for c in zip(*table, strict=True) if any(c[1:])), strict=True))


def as_markdown(table):
    table = [[cell.replace("|", "\\|") for cell in row] for row in without_empty_columns(table)]
    table[1:1] = [["---"] * len(head) for head in table[:1]]
    return "\n".join(f"| {' | '.join(row)} |" for row in table)


def ceilings(run):
    def one(name, probed):
        best = run.ceiling(name)
        note = f" (set by a contender; the probe gave {probed / 1e9:.2f})" if best > probed else ""
        return f"{name} {best / 1e9:.2f} GB/s{note}"

    return ", ".join(one(*item) for item in run.ceilings.items()) or "none measured"


def setting(run):
    machine = run.machine
    if not machine:
        return ""
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return (
        f"{machine['device']}, {machine['cores']} cores, Linux {machine['linux']}; "
        f"{machine['layers']} layers. Ceilings: {ceilings(run)}.\n{versions}."
    )


def markdown(runs):
    parts = ["## Results", as_markdown(verdict_table(latest_verdicts(runs)))]
    for number, run in enumerate(runs, 1):
        parts += [f"## Run {number}", setting(run), as_markdown(time_table(run))]
    return "\n\n".join(filter(None, parts)) + "\n"


def headlines(runs):
    """For each row that was measured: its label, our seconds, and the other's name and seconds."""
    for label, (row, ours, theirs, name) in SCRIPT_HEADLINES.items():
        for run in reversed(runs):
            timed = [it for it in run.others if it["kind"] == "time"]
            times = {it["who"]: it["seconds"] for it in timed if it["row"] == row}
            if ours in times and theirs in times:
                yield label, times[ours], name, times[theirs]
                break
    verdicts = [v for v in latest_verdicts(runs) if "peer" in v and "mount" not in v["case"].who]
    for row, label in HEADLINES.items():
        if v := next((v for v in verdicts if v["row"] == row), None):
            yield label, v["seconds"], v["peer"], v["peer_seconds"]


def chart(runs):
    """Two bars for each headline row, to its own scale: ckptfs without a mount, and a peer."""
    shown = list(headlines(runs))
    devices = " or ".join(dict.fromkeys(str(run.machine.get("device")) for run in runs))
    title = f"Seconds to load onto one {devices}; each pair has its own scale"
    height = 52 + 46 * len(shown)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" width="800" '
        'font-family="sans-serif" font-size="13" fill="#24292f">',
        f'<rect width="800" height="{height}" rx="6" fill="#fff"/>',
        f'<text x="16" y="26" font-size="15" font-weight="bold">{escape(title)}</text>',
    ]
    for index, (row, ours, peer, theirs) in enumerate(shown):
        top = 46 + 46 * index
        parts.append(f'<text x="190" y="{top + 22}" text-anchor="end">{row}</text>')
        bars = [(ours, f"ckptfs, {theirs / ours:.3g}x", "#0969da"), (theirs, peer, "#afb8c1")]
        for y, (seconds, label, colour) in zip((top, top + 18), bars, strict=True):
            width = 430 * seconds / max(ours, theirs)
            parts += [
                f'<rect x="200" y="{y}" width="{width:.1f}" height="16" fill="{colour}"/>',
                f'<text x="{206 + width:.1f}" y="{y + 13}">{seconds:.2f} {escape(label)}</text>',
            ]
    return "\n".join([*parts, "</svg>\n"])
