import json
import struct

import pytest


@pytest.fixture
def write_safetensors(tmp_path):
    """write_safetensors({name: (dtype, shape, data)}) returns the file's path."""

    def write(tensors, name="model.safetensors", metadata=None):
        header, end = {"__metadata__": metadata} if metadata else {}, 0
        for key, (dtype, shape, data) in tensors.items():
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + len(data)]}
            end += len(data)
        text = json.dumps(header).encode()
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        body = b"".join(data for _, _, data in tensors.values())
        path.write_bytes(struct.pack("<Q", len(text)) + text + body)
        return path

    return write
