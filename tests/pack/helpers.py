"""Sources to pack, and ways to change a pack."""

import json
import os
import random
import struct
import subprocess

from pack.spec_reader import checksum
from support import BUILD


def weights(seed, count, width=2):
    """Normal values as BF16 or F32."""
    generator = random.Random(seed)
    block = struct.pack("<4099f", *(generator.gauss(0, 0.02) for _ in range(4099)))
    words = [block[at + 4 - width : at + 4] for at in range(0, len(block), 4)]
    return b"".join(generator.choices(words, k=count))


def write_safetensors(path, tensors):
    """`tensors` maps names to (dtype, shape, bytes)."""
    header, end = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header).encode()
    path.write_bytes(
        b"".join([struct.pack("<Q", len(text)), text, *(t[2] for t in tensors.values())])
    )
    return path


def flip(path, offset):
    """As failing storage does it, with no change of the file's time."""
    data, status = bytearray(path.read_bytes()), path.stat()
    data[offset] ^= 4
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def rewrite(path, change):
    """Lets `change` edit the header and the index, then makes the sizes and checksums fit."""
    data = path.read_bytes()
    (offset,) = struct.unpack_from("<Q", data[-128:], 40)
    trailer, index = bytearray(data[-128:]), bytearray(data[offset:-128])
    change(trailer, index)
    struct.pack_into("<QQ", trailer, 48, len(index), checksum(index))
    header = trailer.copy()
    header[40:48] = header[56:64] = bytes(8)
    for copy in header, trailer:
        struct.pack_into("<Q", copy, 120, checksum(copy[:120]))
    path.write_bytes(header + data[128:offset] + index + trailer)


def craft_frame(path, number, at, byte):
    """Changes a byte of a frame, and makes its checksum fit."""
    data = bytearray(path.read_bytes())
    (table,) = struct.unpack_from("<Q", data[-128:], 40)
    (place,) = struct.unpack_from("<Q", data, table + 16 * number + 8)
    offset, length = place % 2**44, (place >> 48) + 1
    data[offset + at % length] = byte
    path.write_bytes(data)
    fitting = checksum(data[offset : offset + length], number)
    rewrite(path, lambda _, index: struct.pack_into("<Q", index, 16 * number, fitting))


def save(*args, **options):
    """Runs tests/pack/save.c."""
    command = [BUILD / "tests" / "pack" / "save", *map(str, args)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=60, check=False, **options
    )


def save_folder(folder, save_id, parts):
    for step in [*range(parts), "commit"]:
        done = save(folder, save_id, parts, step)
        assert done.returncode == 0, done.stderr


def saved(save_id, parts):
    """What tests/pack/save.c writes, as spec_reader.read() gives it."""
    rows = [save_id * 1000 + part for part in range(parts) for _ in range(2048)]
    tensors = {
        "rows": ("I32", [parts, 2048], struct.pack(f"<{len(rows)}i", *rows)),
        "replica": ("I32", [32768], struct.pack("<i", save_id) * 32768),
    }
    return tensors, {"step": (str(save_id).encode(), None)}, {}
