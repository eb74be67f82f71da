"""Checkpoints of random bytes, written without ckptfs, and the arrays that they must load as."""

import json
import math
import struct
import zipfile

import numpy as np

# Floats are held as unsigned integers of their size, so that NaNs compare equal.
HELD_AS = {"U8": "u1", "BF16": "u2", "F16": "u2", "F32": "u4", "F64": "u8", "I64": "u8"}
HELD_AS |= {"F8_E4M3": "u1", "F8_E5M2": "u1", "C64": "u8"}

# A hole in the file. A load that takes a column of it is too large to do without a mount's daemon.
BALLAST_SHAPE = (2, (32 << 20) + 1)


class Model:
    def __init__(self, path, shapes, seed=0, ballast=False):
        """`shapes` maps each name to a dtype and a shape."""
        random = np.random.default_rng(seed)
        self.path, self.ballast = path, ballast
        self.dtypes = {name: dtype for name, (dtype, _) in shapes.items()}
        self.arrays = {}
        for name, (dtype, shape) in shapes.items():
            held = np.dtype(HELD_AS[dtype])
            data = random.bytes(math.prod(shape) * held.itemsize)
            self.arrays[name] = np.frombuffer(data, held).reshape(shape)

    @property
    def nbytes(self):
        return sum(array.nbytes for array in self.arrays.values()) + 2 * self.ballast

    def save_safetensors(self, file_name="model.safetensors", aligned=False):
        """The path is a folder, as it is in a mount."""
        header, at = {}, 0
        for name, array in self.arrays.items():
            offsets = [at, at + array.nbytes]
            header[name] = dict(dtype=self.dtypes[name], shape=array.shape, data_offsets=offsets)
            at += array.nbytes
        hole = self.ballast * math.prod(BALLAST_SHAPE)
        if hole:
            header["ballast"] = dict(dtype="U8", shape=BALLAST_SHAPE, data_offsets=[at, at + hole])
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8 if aligned else 0)
        self.path.mkdir(exist_ok=True)
        with (self.path / file_name).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.writelines(array.tobytes() for array in self.arrays.values())
            file.truncate(file.tell() + hole)
        return self

    def save_torch(self, orders):
        """As torch.save does BF16 tensors whose dimensions lie in memory in the given orders."""
        pickle = b"\x80\x02}("
        with zipfile.ZipFile(self.path, "w") as archive:
            for key, (name, array) in enumerate(self.arrays.items()):
                stored = np.ascontiguousarray(array.transpose(orders[name]))
                strides = [step // 2 for step in stored.transpose(np.argsort(orders[name])).strides]
                archive.writestr(f"model/data/{key}", stored.tobytes())
                pickle += _text(name) + b"ctorch._utils\n_rebuild_tensor_v2\n(("
                pickle += _text("storage") + b"ctorch\nBFloat16Storage\n" + _text(str(key))
                pickle += _text("cpu") + _int(array.size) + b"tQ" + _int(0)
                pickle += _tuple(array.shape) + _tuple(strides)
                pickle += b"\x89ccollections\nOrderedDict\n)RtR"
            archive.writestr("model/data.pkl", pickle + b"u.")
            archive.writestr("model/version", "3\n")
        return self


def _text(text):
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def _int(number):
    return b"J" + struct.pack("<i", number)


def _tuple(numbers):
    return b"(" + b"".join(map(_int, numbers)) + b"t"


def like_weights(array, dtype, seed):
    """Normal values, among which one in 64 stays as it was: NaNs, denormals and all."""
    random = np.random.default_rng(seed)
    normal = random.standard_normal(array.size * (2 if dtype == "C64" else 1), "f4") / 50
    halves = normal.astype("f2").view("u2")
    values = {
        "BF16": normal.view("u4") >> 16,
        "F16": halves,
        "F8_E5M2": halves >> 8,
        "F8_E4M3": halves >> 8 & 0x80 | halves >> 7 & 0x7F,
    }.get(dtype)
    values = normal.view(array.dtype) if values is None else values.astype(array.dtype)
    return np.where(random.random(array.shape) < 1 / 64, array, values.reshape(array.shape))


def finite(array):
    """F32 bits with one exponent bit cleared, which leaves no NaN: casts may differ on those."""
    return array & np.uint32(0xBFFFFFFF)


def cast(array, source, target):
    """Rounds to nearest even, from F32 or BF16."""
    single = array.astype("u4") << 16 if source == "BF16" else array
    if target == "BF16":
        return ((single + 0x7FFF + (single >> 16 & 1)) >> 16).astype("u2")
    held = np.dtype(HELD_AS[target])
    return single.view("f4").astype(f"f{held.itemsize}").view(held)


def random_box(random, shape):
    """Slices that often take a dimension whole, since that changes how copies merge."""
    ends = [sorted(random.sample(range(n + 1), 2)) for n in shape]
    return tuple(
        slice(0, n) if random.random() < 0.4 else slice(*pair)
        for n, pair in zip(shape, ends, strict=True)
    )


def random_strides(random, array):
    """Byte strides for a copy of `array`, in any order of dimensions and with or without gaps."""
    order = list(range(array.ndim))
    if random.random() < 0.3:
        random.shuffle(order)
    strides, step = [0] * array.ndim, array.itemsize * random.choice([1, 1, 1, 1, 2])
    for axis in reversed(order):
        strides[axis] = step
        step = step * array.shape[axis] + array.itemsize * random.choice([0, 0, 1, 37])
    return strides


def span(array, strides=None):
    """The bytes from a destination's first element to the end of its last."""
    if strides is None or not array.size:
        return array.nbytes
    steps = zip(array.shape, strides, strict=True)
    return array.itemsize + sum((n - 1) * step for n, step in steps)
