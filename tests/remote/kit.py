"""What the tests of remote checkpoints share."""

import hashlib
import json

from mount.kit import noise, safetensors_bytes
from support import run

MIB = 1 << 20
WEIGHTS = noise(1, 3 * MIB)  # 12 MiB, which is several blocks


def put_model(minio, url, weights=WEIGHTS):
    minio.put(f"{url}/model.safetensors", safetensors_bytes({"w": weights}))
    return url


def write_model(folder, shards=2, size=50_000):
    """A sharded model with a config. Returns its tensors' bytes by name."""
    folder.mkdir(parents=True)
    tensors, files = {f"w{i}": noise(i, size // 4) for i in range(shards)}, {}
    for i, (name, array) in enumerate(tensors.items()):
        files[name] = f"model-{i + 1:05}-of-{shards:05}.safetensors"
        (folder / files[name]).write_bytes(safetensors_bytes({name: array}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text('{"model_type": "test"}')
    return {name: array.tobytes() for name, array in tensors.items()}


def reads(url, name="w", expected=WEIGHTS, *flags, **options):
    """Compares digests, since pytest would print every byte."""
    found = run("cat", url, name, *flags, **options).stdout
    return hashlib.sha256(found).digest() == hashlib.sha256(expected).digest()


def is_bulk(request):
    """Whether it asks for tensors' bytes, and not for a listing or a header."""
    return bool(request.range) and request.range[1] - request.range[0] > MIB


def first(count, fault, matches=is_bulk):
    """A `fault` for the first few requests that match."""
    left = iter(range(count))
    return lambda request: (
        fault(request) if matches(request) and next(left, None) is not None else None
    )
