"""Entries that are not tensors come back as torch.load gives them, and run no code."""

import argparse
import collections
import contextlib
import copyreg
import enum
import errno
import io
import pathlib
import pickle
import random
import zipfile

import ckptfs
import numpy as np
import pytest
from ckptfs._plain import load_plain
from formats.craft import Raw, call, name, opcodes, pairs, tensor, torch_zip, write
from python.helpers import assert_same, python
from support import refusal, run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected pickle")
PROTOCOLS = [2, 3, 4, 5]
Point = collections.namedtuple("Point", "x y")


class Mode(enum.Enum):
    MIN = "min"

    def __reduce_ex__(self, protocol):
        """Python 3.11.2 would pickle it through getattr, which torch.load refuses too."""
        return Mode, (self.value,)


class Node:
    class Inner(list):
        __slots__ = ("extra",)


class Keyworded:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.size = size
        return made

    def __reduce_ex__(self, protocol):
        return copyreg.__newobj_ex__, (Keyworded, (), {"size": self.size})


class SetApart:
    def __reduce__(self):
        return SetApart, (), {"kept": 1}, None, None, set_state


def set_state(target, state):
    vars(target).update(state)


def plain_values():
    shared = [1]
    return {
        "betas": (0.9, 0.999),
        "list": [0.9, [None, True, "é"]],
        "sets": [{1, 2}, frozenset({(3, 4)}), set(), ()],
        "keys": ({1: "int", "1": "text", (2, 3): {}, None: 2.5},),
        "dicts": (
            collections.OrderedDict(b=1, a=2),
            collections.Counter("aab"),
            collections.defaultdict(list, a=[1]),
            collections.defaultdict(int),
        ),
        "window": collections.deque([1.5], maxlen=20),
        "numbers": [-(2**31), 2**31, -(2**63), 2**64, -(7**999), 1 + 2j, -0.0],
        "bytes": [bytes(range(256)), b"", bytearray(b"\xff"), bytearray()],
        "surrogate": "\udc80",
        "shared": (shared, shared),
        "python_rng": random.Random(1).getstate(),
        "numpy_rng": np.random.RandomState(1).get_state(),
        "metric": np.float64(0.25),
        "scalars": [np.float16(1.5), np.int8(-3), np.bool_(True), np.complex64(1j), np.str_("ab")],
        "arrays": [
            np.arange(6, dtype=">i2").reshape(2, 3),
            np.arange(6.0).reshape(2, 3).T,
            np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2),
            np.array(["cat", "horse"]),
            np.zeros((0, 2)),
            np.array(3),
            np.dtype("f4"),
        ],
    }


def spelled(value):
    """Differs if any type, order or bit does."""
    out = io.BytesIO()
    pickler = pickle.Pickler(out, 4)
    pickler.fast = True
    pickler.dump(value)
    return out.getvalue()


def assert_plain(got, want):
    assert got.keys() == want.keys()
    for key in want:
        assert spelled(got[key]) == spelled(want[key]), (key, got[key])
    assert got["shared"][0] is got["shared"][1]


def saved(tmp_path, state, protocol=2):
    data = state if isinstance(state, Raw) else pickle.dumps(state, protocol)
    return write(tmp_path, {"a.pt": torch_zip(data)}) / "a.pt"


@pytest.mark.torch
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_data_is_what_torch_load_gives(tmp_path, mount, protocol):
    import torch

    state = plain_values()
    state["torch"] = (torch.Size([2]), torch.Size(), (), torch.bfloat16, torch.device("cuda:1"))
    torch.save(state, path := tmp_path / "a.pt", pickle_protocol=protocol)
    want = torch.load(path, weights_only=False)
    run("pack", path, tmp_path / "a.pack")
    for source in path, tmp_path / "a.pack", mount(path):
        assert_plain(ckptfs.load(source), want)
    assert_plain(ckptfs.load(path, weights_only=False), want)
    target = dict.fromkeys(want) | {"list": (0, 0)}
    ckptfs.load_into(target, path)
    assert_plain(target, want)


@pytest.mark.torch
@pytest.mark.parametrize("zstd", [False, True])
def test_plain_data_in_dcp(tmp_path, zstd):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._extension import ZStandard

    writer = dcp.FileSystemWriter(tmp_path, _extensions=[ZStandard()] * zstd)
    dcp.save(plain_values(), storage_writer=writer)
    want = dict.fromkeys(plain_values())
    dcp.load(want, checkpoint_id=tmp_path)
    assert_plain(ckptfs.load(tmp_path), want)
    got = dict.fromkeys(want)
    dcp.load(got, storage_reader=ckptfs.dcp.Reader(tmp_path))
    assert_plain(got, want)


@pytest.mark.torch
def test_a_tensor_saved_from_a_device_without_storage(tmp_path):
    import torch

    class AsOnXla:
        def __reduce__(self):
            data = torch.arange(6.0).view(2, 3).t()
            rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
            return rebuild, (data, data.dtype, "xla:0", False)

    torch.save({"w": AsOnXla()}, path := tmp_path / "a.pt")
    assert_same(ckptfs.load(path), torch.load(path, map_location="cpu"))


def test_plain_data_without_pytorch_or_numpy(tmp_path):
    path = saved(tmp_path, {"a": ({1: b"2"}, {3}), "b": np.float32(0.5), "c": (np.int8(1),)})
    program = """if True:
        import sys
        sys.modules["torch"] = sys.modules["numpy"] = None
        import ckptfs
        print(*map(ckptfs.open(sys.argv[1]).value, "abc"))
    """
    assert python("-c", program, path) == "({1: b'2'}, {3}) 0.5 Opaque(text='[1]')\n"


@pytest.mark.torch
def test_a_blob_loads_with_weights_only(tmp_path, mount):
    import torch

    want = ({1: {2}}, b"\xff", 2**70, torch.Size([3]), collections.OrderedDict(a=1.5))
    torch.save({"v": want, "step": 3}, tmp_path / "a.pt")
    (blob,) = (mount(tmp_path / "a.pt") / "blobs").iterdir()
    assert spelled(torch.load(blob, weights_only=True)) == spelled(want)


@pytest.mark.torch
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_pack_keeps_objects_whole(tmp_path, protocol):
    import torch

    inner, ring = Node.Inner([1, 2]), Node()
    inner.extra, ring.links = 3, ([ring],)
    state = {
        "args": argparse.Namespace(vocabulary=list(range(100_000)), path=pathlib.Path("/a")),
        "mixed": [Point(1, 2), Mode.MIN, inner, Keyworded(size=4), np.array([None, "a"])],
    }
    path = tmp_path / "a.pt"
    torch.save(state | {"ring": ring, "link": ring.links}, path, pickle_protocol=protocol)
    run("pack", path, tmp_path / "a.pack")
    loaded = ckptfs.load(tmp_path / "a.pack")
    assert all(isinstance(value, ckptfs.Opaque) for value in loaded.values())
    ckptfs.save(loaded, tmp_path / "b.pack")
    got = ckptfs.load(tmp_path / "b.pack", weights_only=False)
    for key, want in state.items():
        assert spelled(got[key]) == spelled(want)
    assert got["ring"].links[0][0] is got["ring"]
    assert got["link"][0][0].links is got["link"]


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["tensor", "setter"])
def test_what_cannot_be_kept_whole_is_not_saved(tmp_path, mount, kind):
    import torch

    value = argparse.Namespace(w=torch.ones(2)) if kind == "tensor" else SetApart()
    torch.save({"ema": value, "betas": (1, 2)}, tmp_path / "a.pt")
    state = ckptfs.load(tmp_path / "a.pt")
    assert state["betas"] == (1, 2)
    with pytest.raises(TypeError, match="'ema': only its description"):
        ckptfs.save(state, tmp_path / "a.pack")
    for source in tmp_path / "a.pt", mount(tmp_path / "a.pt"):
        assert "value 'ema': a pack cannot keep" in refusal("pack", source, tmp_path / "a.pack")
    run("pack", tmp_path / "a.pt", tmp_path / "a.pack", "--exclude=ema")


@pytest.mark.torch
def test_the_parameters_of_a_pickled_module_can_be_packed(tmp_path):
    import torch

    module = torch.nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(2), persistent=False)
    torch.save(module, tmp_path / "a.pt")
    assert "value ''" in refusal("pack", tmp_path / "a.pt", tmp_path / "a.pack")
    run("pack", tmp_path / "a.pt", tmp_path / "a.pack", "--exclude", "")
    assert_same(ckptfs.load(tmp_path / "a.pack"), module.state_dict())


@pytest.mark.torch
def test_diff_compares_an_object_past_the_end_of_its_text(tmp_path):
    import torch.distributed.checkpoint as dcp

    first, second = ({"v": argparse.Namespace(v=[*range(100_000), last])} for last in (1, 2))
    a, b = saved(tmp_path / "a", first), saved(tmp_path / "b", second)
    dcp.save(first, checkpoint_id=tmp_path / "dcp")
    run("diff", a, saved(tmp_path / "same", first))
    run("diff", a, b, status=1)
    assert "value 'v'" in refusal("diff", a, tmp_path / "dcp")


def built(target, state):
    return Raw(target + opcodes(state) + b"b")


@pytest.mark.torch
def test_no_code_runs(tmp_path):
    import torch.distributed.checkpoint as dcp

    eight = call("_codecs.encode", "12345678", "latin1")
    values = {
        "call": call("os.mkdir", str(tmp_path / "ran")),
        "torch_call": call("torch.save", 1, str(tmp_path / "ran")),
        "factory": call("collections.deque", call("builtins.map", name("os.mkdir"), ["ran"])),
        "object_dtype": call("numpy.core.multiarray.scalar", call("numpy.dtype", "O8"), eight),
        "direct_array": call("numpy.ndarray", (1,), "O", eight),
        "attribute": built(call("collections.deque"), {"a": 1}),
        "stand_in": (name("numpy.dtype"),),
    }
    state = ckptfs.load(saved(tmp_path, Raw(opcodes(values))))
    assert {key for key, it in state.items() if isinstance(it, ckptfs.Opaque)} == set(values)
    run("pack", tmp_path / "a.pt", tmp_path / "a.pack")
    for source in "a.pt", "a.pack":
        with pytest.raises(dcp.CheckpointException, match="'call' is not plain data"):
            dcp.load({"call": None}, storage_reader=ckptfs.dcp.Reader(tmp_path / source))
    assert not (tmp_path / "ran").exists()


def test_a_dtype_takes_no_flags_from_the_file(tmp_path):
    dtype = built(call("numpy.dtype", "i8"), (3, "<", None, None, None, -1, -1, 63))
    got = ckptfs.open(saved(tmp_path, Raw(opcodes({"v": dtype})))).value("v")
    assert (got, got.hasobject) == (np.int64, False)


@pytest.mark.parametrize("fillings", [1, 2])
def test_an_array_is_filled_only_once(fillings):
    array = call("numpy.core.multiarray._reconstruct", name("numpy.ndarray"), (0,), "b")
    data = call("_codecs.encode", "ab", "latin1")
    for _ in range(fillings):
        array = built(array, (1, (2,), call("numpy.dtype", "u1"), False, data))
    blob = torch_zip(Raw(array))
    with pytest.raises(pickle.UnpicklingError) if fillings > 1 else contextlib.nullcontext():
        assert load_plain(blob).tolist() == [97, 98]


def doubled(levels):
    """A tuple of 2**levels leaves."""
    return Raw(b")" + b"q\x09h\x09\x86" * levels)


def expanded(count):
    return tensor([count], strides=[0], count=1)


GIB = 1 << 30
LONG_LIST = Raw(b"](" + b"N" * 20_000 + b"e")
HOLLOW = call("numpy.core.numeric._frombuffer", call("builtins.bytes"), "u1", (GIB, 0))
CONVERT = "torch._utils._rebuild_device_tensor_from_cpu_tensor"
QUANTIZED = "torch._utils._rebuild_qtensor"
STORAGE = Raw(opcodes(("storage", name("torch.QUInt8Storage"), "0", "cpu", 1)) + b"Q")
AFFINE = (name("torch.per_tensor_affine"), 1, 0)
SIZED = {
    "bytearray": call("builtins.bytearray", GIB),
    "bytearray8": Raw(b"\x96" + GIB.to_bytes(8, "little")),
    "tensor": call("torch.ByteTensor", GIB),
    "storage": call("torch.storage.UntypedStorage", GIB),
    "new": Raw(name("torch.Tensor") + opcodes((GIB,)) + b"\x81"),
    "indirect": call(
        "torch._tensor._rebuild_from_type_v2", name("builtins.bytearray"), None, (GIB,), {}
    ),
    "resized": built(built(expanded(1), ()), (expanded(1), 0, (GIB,), (1,))),
    "codec": call("_codecs.encode", call("_codecs.encode", "a", "latin1"), "hex"),
    "rows": call("builtins.set", expanded(1)),
    "spliced": Raw(b"]q\0Na" + (call("builtins.slice", 0, 0) + b"h\0s") * 28),
    "deep key": pairs((Raw(b")" + b"\x85" * 500_000), 1)),
}
EXPANDING = {
    "copies": [Raw(LONG_LIST + b"q\0"), *[call("builtins.list", Raw(b"h\0"))] * 7000],
    "key": Raw(b"}" + doubled(60) + b"Ns"),
    "keys": pairs((doubled(60), 1)),
    "set": call("builtins.set", [doubled(60)]),
    "members": Raw(b"\x8f(" + doubled(60) + b"\x90"),
    "frozenset": Raw(b"(" + doubled(60) + b"\x91"),
    "hollow array": call("builtins.list", HOLLOW),
    "converted": call(CONVERT, expanded(GIB), name("torch.int8"), "cpu", False),
    "quantized": call(QUANTIZED, STORAGE, 0, (GIB,), (0,), AFFINE, False, {}),
}


def packed(path, blob):
    """A pack keeps a blob as it is given, as DCP does."""
    ckptfs.save({"v": ckptfs.Opaque("what()", blob)}, path)
    return path


@pytest.mark.torch
@pytest.mark.parametrize("case", SIZED)
def test_what_no_pickler_writes_is_not_built(tmp_path, case):
    path = packed(tmp_path / "a.pack", torch_zip(SIZED[case], b"x", version="3\n"))
    assert ckptfs.load(path)["v"].text == "what()"


@pytest.mark.torch
@pytest.mark.parametrize("case", [*EXPANDING, "zip"])
def test_a_value_that_expands_is_refused(tmp_path, case):
    if case == "zip":
        blob = torch_zip(tensor([1 << 20]), bytes(1 << 20), compression=zipfile.ZIP_DEFLATED)
    else:
        blob = torch_zip(EXPANDING[case], b"x", version="3\n")
    with pytest.raises(OSError, match=r"a\.pack: value 'v': its \w+ expands past") as raised:
        ckptfs.load(packed(tmp_path / "a.pack", blob))
    assert raised.value.errno == errno.EFBIG


@pytest.mark.torch
def test_a_dcp_value_that_expands_is_read_only_on_request(tmp_path):
    import torch.distributed.checkpoint as dcp

    class Copy:
        def __reduce__(self):
            return set, (row,)

    row = list(range(1000))
    dcp.save({"v": tuple(Copy() for _ in range(1000))}, checkpoint_id=tmp_path)
    with pytest.raises(OSError, match="value 'v': its pickle expands past 256 times"):
        ckptfs.load(tmp_path)
    assert ckptfs.load(tmp_path, weights_only=False)["v"] == (set(row),) * 1000


@pytest.mark.torch
def test_a_torch_file_hides_no_size_in_an_object(tmp_path):
    state = ckptfs.load(saved(tmp_path, Raw(opcodes({"v": SIZED["bytearray"]}))))
    assert state["v"].text == f"builtins.bytearray({GIB})"
    hidden = call("torch.Size", [EXPANDING["keys"]])
    with pytest.raises(OSError, match=r"a\.pt: value 'v': its pickle expands"):
        ckptfs.load(saved(tmp_path, Raw(opcodes({"v": hidden}))))


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore")
def test_all_that_weights_only_takes(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    tagged = torch.ones(2)
    tagged.note = "kept"
    tensors = (
        torch.nn.Parameter(torch.ones(100_000, dtype=torch.uint8), requires_grad=False),
        torch.ones(1).expand(GIB),
        torch.ones(2, dtype=torch.uint16),
        torch.eye(2).to_sparse(),
        torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.quint8),
        torch.empty(GIB, device="meta"),
        torch.nn.Linear(1, 1).state_dict(),
        tagged,
    )
    allowed = (Point(1, {2}), Mode.MIN, argparse.Namespace(w=tagged))
    row = list(range(10_000))
    state = {"tensors": tensors, "allowed": allowed, "other": (torch.strided, bytearray)}
    dcp.save(state | {"shared": ([row] * 10_000,)}, checkpoint_id=tmp_path)
    with torch.serialization.safe_globals([Point, Mode, argparse.Namespace]):
        got = ckptfs.load(tmp_path)
    for key, want in state.items():
        assert repr(got[key]) == repr(want)
    assert got["tensors"][-1].note == "kept"
    assert got["shared"][0][-1] == row
    assert isinstance(ckptfs.load(tmp_path, select="allowed")["allowed"], ckptfs.Opaque)
