"""A reader of packs, written from docs/pack-format.md. It shares no code with ckptfs."""

import ctypes
import io
import itertools
import math
import re
import struct

import numpy as np

xxhash, zstd = ctypes.CDLL("libxxhash.so.0"), ctypes.CDLL("libzstd.so.1")
xxhash.XXH3_64bits_withSeed.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64]
xxhash.XXH3_64bits_withSeed.restype = ctypes.c_uint64
zstd.ZSTD_decompress.argtypes = [ctypes.c_char_p, ctypes.c_size_t] * 2
zstd.ZSTD_decompress.restype = ctypes.c_size_t

FRAME = 65536
RAW, PLANES, RANKS, CHANGES = range(4)
HEADER = struct.Struct("<8sIIQI4xQQQQ56xQ")


def checksum(data, seed=0):
    return xxhash.XXH3_64bits_withSeed(bytes(data), len(data), seed)


def bits_of(dtype):
    return 8 if dtype == "BOOL" else int(re.match(r"\D+(\d+)", dtype)[1])


def inflate(stored, size):
    plane = ctypes.create_string_buffer(size)
    assert zstd.ZSTD_decompress(plane, size, stored, len(stored)) == size
    return plane.raw


def decode_planes(stored, size):
    width = stored[0]
    assert width in (1, 2, 4)
    count, rest, words = size // width, io.BytesIO(stored[1 + 2 * width :]), bytearray(size)
    for p, length in enumerate(struct.unpack_from(f"<{width}H", stored, 1)):
        plane = rest.read(length)
        words[p::width] = plane if length == count else inflate(plane, count)
    assert not rest.read()
    if width == 1:
        return words
    # Rotates all the words at once, as one long number.
    number = int.from_bytes(words, "little")
    low_bits = number & int.from_bytes((1).to_bytes(width, "little") * count, "little")
    return ((number ^ low_bits) >> 1 | low_bits << (8 * width - 1)).to_bytes(size, "little")


def decode_ranks(stored, size):
    width, extra_bits, has_low, count, symbols, *asks = struct.unpack_from("<3BxI12s4H", stored)
    assert width in (1, 2, 4)
    assert count * width <= size
    rest = io.BytesIO(stored[32:])

    def section(length):
        padded = rest.read(-(-length // 16) * 16)
        assert not any(padded[length:])
        return np.frombuffer(padded[:length], "u1")

    def bits(number):
        return np.unpackbits(section(-(-number // 8)), count=number, bitorder="little")

    low = section(2 * count).view("<u2") if has_low else 0
    middle = section(count).astype("u4") if width > 1 else None
    tops = np.zeros(count, "u4")
    for bit in range(extra_bits):
        tops |= bits(count) << bit
    asking = np.arange(count)
    for turn, expected in enumerate(asks):
        codes = bits(2 * len(asking)).reshape(-1, 2) @ [1, 2]
        tops[asking[codes < 3]] |= np.frombuffer(symbols, "u1")[3 * turn + codes[codes < 3]]
        asking = asking[codes == 3]
        assert len(asking) == expected
    tops[asking] |= section(len(asking))
    assert rest.read() == bytes(16)
    if width == 1:
        values = tops >> 1 | (tops & 1) << 7
    else:
        values = (middle & 0x80) << 8 | tops << 7 | middle & 0x7F
    if width == 4:
        values = values << 16 | low
    return values.astype(f"<u{width}").tobytes()


def apply_changes(stored, before, n):
    expected, count, narrow, wide, width, low_bits = struct.unpack_from("<Q3H2B", stored)
    assert checksum(before, n) == expected
    values, rest = np.frombuffer(before.ljust(FRAME, b"\0"), f"<u{width}"), io.BytesIO(stored[16:])

    def bits(number):
        words = np.frombuffer(rest.read(-(-number // 32) * 4), "u1")
        return np.unpackbits(words, count=number, bitorder="little")

    marks = np.flatnonzero(bits(count and count + (len(values) >> low_bits)))
    lows = bits(count * low_bits).reshape(count, low_bits) @ (1 << np.arange(low_bits))
    kinds = bits(2 * count).reshape(count, 2) @ [1, 2]
    differences, half = 1 - 2 * kinds, max(width // 2, 1)
    differences[kinds == 3] = np.frombuffer(rest.read(wide * width), f"<i{width}")
    differences[kinds == 2] = np.frombuffer(rest.read(narrow * half), f"<i{half}")
    assert (count and 4) <= len(end := rest.read()) < 20
    assert not any(end)
    after = values.copy()
    np.add.at(after, (marks - np.arange(count) << low_bits) + lows, differences.astype(after.dtype))
    return after.tobytes()[: len(before)]


def cut(dtype, shape, data, start, size):
    """The bytes of a box of a tensor."""
    if list(size) == shape:
        return data
    bits = bits_of(dtype)
    rows = np.frombuffer(data, "u1").reshape(*shape[:-1], -1)
    box = [slice(a, a + n) for a, n in zip(start[:-1], size[:-1], strict=True)]
    return rows[*box, start[-1] * bits // 8 : (start[-1] + size[-1]) * bits // 8].tobytes()


class File:
    """A pack or a commit file."""

    def __init__(self, path, signature=b"\x89CKPACK\n"):
        self.raw = path.read_bytes()
        magic, self.version = struct.unpack_from("<8sI", self.raw)
        assert magic == signature
        assert self.version in (1, 2)
        header, end = self.raw[:128], len(self.raw)
        assert header[120:] == struct.pack("<Q", checksum(header[:120]))
        if self.version == 2:
            header, end = self.raw[-128:], end - 128
            assert (
                self.raw[:120] == header[:40] + bytes(8) + header[48:56] + bytes(8) + header[64:120]
            )
        _, _, self.features, self.save_id, self.part, *rest = HEADER.unpack(header)
        self.data_size, self.index_offset, index_size, index_checksum, self.checksum = rest
        assert self.checksum == checksum(header[:120])
        assert self.features < 8
        assert end == self.index_offset + index_size
        assert checksum(self.raw[self.index_offset : end]) == index_checksum
        self.index = io.BytesIO(self.raw[self.index_offset : end])

    def number(self, size=8):
        return int.from_bytes(self.index.read(size), "little")

    def items(self):
        return range(self.number(4))

    def string(self):
        return self.index.read(self.number(4)).decode(errors="surrogateescape")


class Pack(File):
    def __init__(self, path, read_base=None):
        super().__init__(path)
        self.data, self.frames, self.codecs, self.reference = bytearray(), [], [], None
        for n in range(-(-self.data_size // FRAME)):
            self.read_frame(n)
        self.tensors = {self.string(): self.tensor() for _ in self.items()}
        if self.features & 4:
            self.stand_on_base(path.parent if self.features & 1 else path, read_base or read)
        self.values = {self.string(): (self.range(), self.range()) for _ in self.items()}
        self.assets = {self.string(): self.range() for _ in self.items()}
        self.read_additions()

    def stand_on_base(self, path, read_base):
        size, self.base_id, expected = struct.unpack_from("<I32xQQ", self.raw, 28)
        assert checksum(self.raw[128 : 128 + size]) == expected
        self.reference = self.raw[128 : 128 + size].decode()
        base, before = read_base(path.parent / self.reference)[0], bytearray(self.data_size)
        for name in sorted(self.tensors, key=str.encode, reverse=True):
            dtype, shape, chunks = self.tensors[name]
            if name in base and base[name][:2] == (dtype, shape):
                for box, offset in sorted(chunks.items(), reverse=True):
                    data = cut(*base[name], *box)
                    before[offset : offset + len(data)] = data
        for n, (offset, length) in enumerate(self.frames):
            if self.codecs[n] == CHANGES:
                frame, stored = (
                    slice(n * FRAME, (n + 1) * FRAME),
                    self.raw[offset : offset + length],
                )
                self.data[frame] = apply_changes(stored, bytes(before[frame]), n)

    def read_additions(self):
        self.nestings, self.kinds, self.versions = {}, {}, {}
        additions = {}
        while len(tag := self.index.read(4)) == 4:
            additions[tag] = self.index.read(self.number(4))
        self.changed = b"DIFF" in additions and struct.unpack("<QQ", additions[b"DIFF"])
        if b"KEYS" not in additions:
            return
        self.index, known = io.BytesIO(additions[b"KEYS"]), [None]
        for name in *self.tensors, *self.values:
            if (number := self.number(4)) == len(known):
                known.append(self.string())
            self.nestings[name] = known[number]
            if name in self.values:
                self.kinds[name] = self.number(1)
        fields = self.index.read().decode().split("\0")
        self.versions = dict(zip(fields[:-1:2], fields[1::2], strict=True))

    def read_frame(self, n):
        expected, place, length = self.number(), self.number(6), self.number(2) + 1
        codec, offset = divmod(place, 2**44)
        size, stored = min(FRAME, self.data_size - n * FRAME), self.raw[offset : offset + length]
        assert offset >= (sum(self.frames[-1]) if n else 128)
        assert offset + length <= self.index_offset
        assert checksum(stored, n) == expected
        assert length <= size
        if self.version == 1:
            assert not codec
            codec = PLANES if length < size else RAW
        assert offset % [4096, 1, 16, 16][codec] == 0
        data = [lambda *_: stored, decode_planes, decode_ranks, lambda *_: b""][codec](stored, size)
        self.data += data.ljust(size, b"\0")
        self.codecs.append(codec)
        self.frames.append((offset, length))

    def tensor(self):
        dtype, shape = self.string(), [self.number() for _ in self.items()]

        def terms():
            return tuple(self.number() for _ in shape)

        return dtype, shape, {(terms(), terms()): self.number() for _ in self.items()}

    def range(self):
        offset, length = self.number(), self.number()
        return None if offset == 2**64 - 1 else bytes(self.data[offset : offset + length])


def packs_of(path, read_base=None):
    if not path.is_dir():
        return [Pack(path, read_base)]
    commit = File(path / "pack.commit", b"\x89CKCOMT\n")
    names = [f"part-{commit.save_id:016x}-{n:05}.pack" for n in range(commit.part)]
    packs = [Pack(path / name, read_base) for name in names]
    for n, pack in enumerate(packs):
        assert (pack.features & 1, pack.save_id, pack.part) == (1, commit.save_id, n)
        assert pack.checksum == commit.number()
    return packs


def assemble(dtype, shape, chunks):
    bits = bits_of(dtype)
    whole = bytearray(math.prod(shape) * bits // 8)
    assert sum(math.prod(size) for _, size in chunks) == math.prod(shape)
    for (start, size), stored in chunks.items():
        if list(size) == shape:
            return bytes(stored[: len(whole)])
        row = size[-1] * bits // 8
        ranges = [range(a, a + n) for a, n in zip(start[:-1], size[:-1], strict=True)]
        for n, leading in enumerate(itertools.product(*ranges)):
            at = 0
            for term, extent in zip((*leading, start[-1]), shape, strict=True):
                at = at * extent + term
            whole[at * bits // 8 : at * bits // 8 + row] = stored[n * row : (n + 1) * row]
    return bytes(whole)


def read(path, read_base=None):
    """Three dicts: (dtype, shape, bytes) of tensors, (text, blob) of values, and the assets.

    `read_base` does the same for a delta's base, which it must if that is no pack.
    """
    tensors, values, assets = {}, {}, {}
    for pack in packs_of(path, read_base):
        for name, (dtype, shape, chunks) in pack.tensors.items():
            known = tensors.setdefault(name, (dtype, shape, {}))
            assert known[:2] == (dtype, shape)
            for box, offset in chunks.items():
                known[2].setdefault(box, memoryview(pack.data)[offset:])
        values, assets = pack.values | values, pack.assets | assets
    return {name: (*t[:2], assemble(*t)) for name, t in tensors.items()}, values, assets
