"""The rows of the scoreboard: what each one times, and the figure that it must reach.

Unless a row says more, no way to load may be slower than the best peer.
"""

import dataclasses
from collections.abc import Callable

from common import CAN_PASS_THROUGH, MIB

from board.case import Case, Scene
from board.savers import FORMATS

PLAIN, DIRECT = "ckptfs", "ckptfs[io=direct]"
MOUNT, KEPT = "ckptfs[mount]", "ckptfs[mount,keep_gpu]"

# Each peer with the settings that its own documentation gives for the state.
PEERS = {
    "cold": ["safetensors", "instanttensor[io_depth=32]", "fastsafetensors", "runai"],
    "warm": [
        "safetensors",
        "safetensors[device,backend=pread]",
        "instanttensor[INSTANTTENSOR_BACKEND=BUFFERED]",
        "instanttensor[INSTANTTENSOR_BACKEND=MMAP]",
        "fastsafetensors[FASTSAFETENSORS_ODIRECT=0]",
        "runai[RUNAI_STREAMER_FS_STRATEGY=sync_buffered]",
        "runai[RUNAI_STREAMER_FS_STRATEGY=io_uring_buffered]",
    ],
    "tmpfs": ["safetensors", "instanttensor", "fastsafetensors", "runai"],
    "converted": ["flashpack", "tensorizer[num_readers=8]", "torch.load"],
}

COLD = Scene("llama", "safetensors", "cold")
WARM = COLD._replace(state="warm")
TMPFS = WARM._replace(format="tmpfs")
DCP_WARM = WARM._replace(format="dcp")
MOE = WARM._replace(model="moe")


@dataclasses.dataclass
class Goal:
    case: Case
    what: str
    figure: Callable  # of the Figures; LookupError if something was not measured
    needs: list = dataclasses.field(default_factory=list)
    rivals: list = dataclasses.field(default_factory=list)  # the fastest of these counts
    ceiling: str | None = None
    target: dict = dataclasses.field(default_factory=dict)
    excuse: "Goal | None" = None  # meeting this instead is enough

    @property
    def cases(self):
        return [self.case, *self.needs, *self.rivals]


def peers(scene):
    if scene.format == "dcp":
        return [scene.by("dcp.load")]
    if scene.format == "tmpfs":
        return [scene.by(who) for who in PEERS["tmpfs"]]
    scene = scene._replace(format="safetensors", state=scene.state.replace("again", "warm"))
    converted = PEERS["converted"] if scene.model == "llama" else []
    return [scene.by(who) for who in PEERS[scene.state] + converted]


def speedup(case, at_least=1, rivals=None):
    rivals = rivals or peers(case.scene)
    return Goal(
        case,
        "as fast as the best peer",
        lambda got: got.seconds(got.fastest(rivals)) / got.seconds(case),
        rivals=rivals,
        target={"at_least": at_least},
    )


def of_ceiling(case, ceiling, at_least=None):
    return Goal(
        case,
        f"of the {ceiling} ceiling",
        lambda got: 100 * got.least_bytes(case) / got.seconds(case) / got.ceiling(ceiling, case),
        ceiling=ceiling,
        target={"at_least": at_least, "unit": "%"},
    )


def beside(case, other, at_least=None):
    return Goal(
        case,
        f"as fast as {other.who if other.scene == case.scene else other.scene}",
        lambda got: got.seconds(other) / got.seconds(case),
        needs=[other],
        target={"at_least": at_least},
    )


def memory(case):
    return Goal(
        case,
        "of host memory added",
        lambda got: got.most(case, "peak_bytes") / MIB,
        target={"unit": "MiB"},
    )


def cold_row(scene):
    """The disk bounds these, so 90% of what a probe read from the same files is enough."""
    for case in scene.by(PLAIN), scene.by(DIRECT), scene.by(MOUNT):
        yield dataclasses.replace(speedup(case), excuse=of_ceiling(case, "read", 90))
        yield of_ceiling(case, "read")
    yield memory(scene.by(DIRECT))


def warm_row(scene):
    for case in scene.by(PLAIN), scene.by(KEPT), scene.by(MOUNT):
        yield speedup(case)
        yield of_ceiling(case, "PCIe")
    yield memory(scene.by(PLAIN))


def read_once(case):
    return Goal(
        case,
        "the checkpoint's size read from disk",
        lambda got: got.most(case, "disk_bytes") / got.least_bytes(case),
    )


def ranks_cold():
    scene = COLD._replace(ways=4, together=True)
    for case in scene.by(PLAIN), scene.by(MOUNT):
        yield read_once(case)
        yield speedup(case, rivals=[scene.by("safetensors")])


def ranks_warm():
    scene = WARM._replace(ways=4, together=True)
    for who in PLAIN, KEPT, MOUNT:
        yield speedup(scene.by(who), rivals=[scene.by("safetensors")])


def second_load():
    for who in PLAIN, KEPT, MOUNT:
        yield speedup(COLD._replace(state="again").by(who))


def save_of(model, format):
    return Scene(model, format, "save").by(FORMATS[format].writer)


def saving():
    others = ["safetensors", "fastsafetensors", "flashpack", "tensorizer", "torch"]
    rivals = [save_of("llama", format) for format in others]
    for format in "pack", "compressed":
        case, read_back = save_of("llama", format), COLD._replace(format=format).by(DIRECT)
        yield of_ceiling(case, "write")
        yield dataclasses.replace(speedup(case, rivals=rivals), needs=[read_back])


def python():
    for scene in WARM, DCP_WARM, MOE:
        for who in "load_into", "load", "stream", "dcp.Reader":
            yield speedup(scene.by(who))


def allocators():
    for kind in "expandable", "async", "vmm", "cupy":
        yield beside(WARM.by(f"ckptfs[mount,keep_gpu,alloc={kind}]"), WARM.by(KEPT))


def decoding():
    """The link's ceiling counts the bytes as they are loaded, so coded ones can pass it."""
    coded = WARM._replace(format="compressed")
    for who in PLAIN, KEPT, "load_into":
        yield of_ceiling(coded.by(who), "PCIe", 140)
        yield speedup(coded.by(who), 2)


def decoding_cold():
    case = COLD._replace(format="compressed").by(DIRECT)
    yield Goal(
        case,
        "the read ceiling, in the model's bytes",
        lambda got: got.most(case, "model_bytes") / got.seconds(case) / got.ceiling("read", case),
        ceiling="read",
        target={"at_least": 1.45},
    )
    yield of_ceiling(case, "read")
    yield speedup(case)


def resident():
    for format in "safetensors", "compressed":
        case = Scene("llama", format, "held").by(KEPT)
        yield of_ceiling(case, "PCIe", 140)
        yield Goal(
            case,
            "of its size in the daemon's cache",
            lambda got, case=case: got.most(case, "held_bytes") / got.least_bytes(case),
            target={"at_most": 0.7},
        )


def headroom():
    for scene in COLD._replace(format="sparse"), TMPFS:
        yield of_ceiling(scene.by(DIRECT), "PCIe")


def untuned(*scenes):
    for scene in scenes:
        python = "load_into" if scene.ways == 1 else "dcp.Reader"
        for who in PLAIN, KEPT, MOUNT, "ioctl[mount,keep_gpu]", "command", python:
            yield speedup(scene.by(who))
        yield from through_files(scene)


def through_files(scene):
    """A mount's files, beside the library that reads the checkpoint without one."""
    usual = scene.by("dcp.load" if scene.format == "dcp" else "safetensors")
    yield beside(scene.by("view[mount]"), usual, 1)
    if CAN_PASS_THROUGH:
        yield beside(scene.by("view[mount,passthrough=32G]"), usual, 1)


ROWS = {
    name: list(goals)
    for name, goals in {
        "cold": cold_row(COLD),
        "warm": warm_row(WARM),
        "tmpfs": warm_row(TMPFS),
        "tp4-cold": cold_row(COLD._replace(ways=4)),
        "tp4-warm": warm_row(WARM._replace(ways=4)),
        "dcp-cold": cold_row(COLD._replace(format="dcp")),
        "dcp-warm": warm_row(DCP_WARM),
        "dcp-tp4-cold": cold_row(COLD._replace(format="dcp", ways=4)),
        "moe-warm": warm_row(MOE),
        "ranks-cold": ranks_cold(),
        "reload": second_load(),
        "tiled-cold": cold_row(COLD._replace(format="tiled", ways=4)),
        "compressed-cold": decoding_cold(),
        "save": saving(),
        "cast-warm": warm_row(WARM._replace(model="llama-f32")),
        "python": python(),
        "ranks-warm": ranks_warm(),
        "allocators": allocators(),
        "pack-warm": [speedup(WARM._replace(format="pack").by(PLAIN))],
        "compressed-warm": decoding(),
        "compressed-tp4": [speedup(Scene("llama", "tiled-compressed", "warm", 4).by(PLAIN), 6)],
        "resident": resident(),
        "mount-files": through_files(WARM),
        "headroom": headroom(),
        "small": untuned(WARM._replace(model="small")),
        "many": untuned(WARM._replace(model="many")),
        "huge": untuned(WARM._replace(model="huge")),
        "columns": untuned(DCP_WARM._replace(model="columns")),
        "conv": untuned(DCP_WARM._replace(model="conv"), WARM._replace(model="conv", ways=3)),
        "odd": untuned(DCP_WARM._replace(model="odd", ways=3)),
    }.items()
}

# These rows are scripts of their own, beside scoreboard.py. The first ones use no GPU.
ON_HOST = ["mount", "metadata", "host", "export", "analyze", "storage", "pack"]
SCRIPTS = [*ON_HOST, "vllm_load", "pretrained", "saving", "deltas", "trainers", "buckets"]

GROUPS = {
    "gpu": list(ROWS),
    "cpu": ON_HOST,
    "engines": ["vllm_load", "pretrained"],
    "shapes": ["small", "many", "huge", "columns", "conv", "odd"],
    "all": [*ROWS, *SCRIPTS],
}
