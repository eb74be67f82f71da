"""Writes checkpoints byte by byte, so that a test can get any one thing wrong."""

import dataclasses
import io
import json
import math
import os
import struct
import time
import zipfile

from support import run


class Raw(bytes):
    """Opcodes, which go into a pickle as they are."""


def opcodes(value):
    match value:
        case Raw():
            return value
        case None:
            return b"N"
        case bool():
            return b"\x88" if value else b"\x89"
        case int():
            return b"\x8a\x08" + struct.pack("<q", value)
        case str():
            return b"X" + struct.pack("<I", len(value.encode())) + value.encode()
        case tuple():
            return b"(" + b"".join(map(opcodes, value)) + b"t"
        case list():
            return b"](" + b"".join(map(opcodes, value)) + b"e"
        case dict():
            return pairs(*value.items())
    raise TypeError(value)


def pairs(*items):
    return Raw(b"}(" + b"".join(opcodes(k) + opcodes(v) for k, v in items) + b"u")


def name(dotted):
    return Raw("c{}\n{}\n".format(*dotted.rsplit(".", 1)).encode())


def call(function, *args):
    return Raw(name(function) + opcodes(args) + b"R")


def instance(cls, state):
    return Raw(name(cls) + b")\x81" + opcodes(state) + b"b")


def pickled(value):
    return b"\x80\x02" + opcodes(value) + b"."


def tensor(shape, *, strides=None, offset=0, count=None, storage="Byte", key="0"):
    strides = strides or [math.prod(shape[d + 1 :]) for d in range(len(shape))]
    count = math.prod(shape) if count is None else count
    stored = Raw(opcodes(("storage", name(f"torch.{storage}Storage"), key, "cpu", count)) + b"Q")
    layout = offset, tuple(shape), tuple(strides)
    return call("torch._utils._rebuild_tensor_v2", stored, *layout, False, {})


def torch_zip(root, *storages, compression=zipfile.ZIP_STORED, **members):
    """`root` is a value for opcodes(), or a whole pickle."""
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression) as archive:
        archive.writestr("archive/data.pkl", root if type(root) is bytes else pickled(root))
        for member, data in members.items():
            archive.writestr(f"archive/{member}", data)
        for key, data in enumerate(storages):
            archive.writestr(f"archive/data/{key}", data)
    return out.getvalue()


def raw_safetensors(header, data=b""):
    text = header.encode() if isinstance(header, str) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def safetensors(tensors, metadata=None):
    """Each tensor is a vector of bytes."""
    header, at = {"__metadata__": metadata}, 0
    for key, data in tensors.items():
        header[key] = {"dtype": "U8", "shape": [len(data)], "data_offsets": [at, at + len(data)]}
        at += len(data)
    return raw_safetensors(header, b"".join(tensors.values()))


def index(weight_map):
    return json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}, indent=2).encode()


@dataclasses.dataclass
class Chunk:
    """Of the vector of bytes "w", whose element i is i."""

    start: int
    size: int
    item: bytes | None = None
    file: str = "__0_0.distcp"
    transforms: list | None = None
    values: bytes | None = None  # in place of those


def dcp(size, *chunks, dtype="uint8", saved_in=None):
    """The files of a DCP checkpoint, in the order in which a save writes them."""
    module, files, boxes, items = "torch.distributed.checkpoint.metadata.", {}, [], []
    for chunk in chunks:
        values = chunk.values or bytes(range(chunk.start, chunk.start + chunk.size))
        item, before = (
            chunk.item or torch_zip(tensor([chunk.size]), values),
            files.get(chunk.file, b""),
        )
        files[chunk.file] = before + item
        start, sizes = call("torch.Size", (chunk.start,)), call("torch.Size", (chunk.size,))
        boxes.append(instance(module + "ChunkStorageMetadata", {"offsets": start, "sizes": sizes}))
        info = {"relative_path": chunk.file, "offset": len(before), "length": len(item)}
        info["transform_descriptors"] = chunk.transforms
        key = instance(module + "MetadataIndex", {"fqn": "w", "offset": start})
        items.append((key, instance(module + "_StorageInfo", info)))
    entry = {
        "properties": instance(module + "TensorProperties", (name(f"torch.{dtype}"),)),
        "size": call("torch.Size", (size,)),
        "chunks": boxes,
    }
    state = {
        "state_dict_metadata": {"w": instance(module + "TensorStorageMetadata", entry)},
        "storage_data": pairs(*items),
        "storage_meta": instance(module + "StorageMeta", {"checkpoint_id": saved_in}),
    }
    return files | {".metadata": pickled(instance(module + "Metadata", state))}


def write(folder, files):
    for file, data in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(data)
    return folder


def postdate(file, seconds):
    then = time.time() + seconds
    os.utime(file, (then, then))


def manifest(path, *options):
    return json.loads(run("ls", "--json", path, *options).stdout)


def contents(path, *options):
    """Each tensor's bytes, by name."""
    names = manifest(path, *options)["tensors"]
    return {key: run("cat", path, *options, "--", key).stdout for key in names}
