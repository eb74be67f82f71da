"""
These tests use the double, or with CKPTFS_GPU=real the machine's driver. Files named *_double.py
and *_real.py need that one, and are not collected with the other.
"""

import contextlib
import copy
import itertools
import shutil

import numpy as np
import pytest
from faults.inject import faulty
from gpu.harness import REAL, Client, environment
from gpu.models import Model, finite, like_weights
from support import mounted, run

collect_ignore_glob = ["*_double.py" if REAL else "*_real.py"]


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def model(store):
    """Tensors that span several blocks, at odd offsets, among small ones."""
    shapes = {
        "bytes": ("U8", (100_003,)),
        "wide": ("BF16", (1201, 4099)),
        "scalar": ("I64", ()),
        "tall": ("F32", (70_001, 19)),
        "conv": ("F32", (61, 47, 5, 3)),
        "experts": ("BF16", (5, 301, 517)),
        "empty": ("F32", (0, 7)),
        "double": ("F64", (129, 65)),
    }
    made = Model(store / "model", shapes)
    made.arrays["tall"] = finite(made.arrays["tall"])
    made.arrays["experts"] = made.arrays["experts"] & 0xBFFF
    return made.save_safetensors()


@pytest.fixture(scope="session")
def large(store, model):
    """The same with ballast, for a daemon that has to make a context."""
    made = copy.copy(model)
    made.path, made.ballast = store / "large", True
    return made.save_safetensors()


@pytest.fixture(scope="session")
def permuted(store):
    shapes = {"transposed": ("BF16", (1531, 2053)), "channels_last": ("BF16", (33, 65, 7, 5))}
    orders = {"transposed": (1, 0), "channels_last": (0, 2, 3, 1)}
    return Model(store / "permuted.pt", shapes, seed=1).save_torch(orders)


@pytest.fixture(scope="session")
def packs(store, model):
    """The model as packs, by kind."""
    tiles = ["--ways", 3, "--split", "wide=1", "--split", "experts=1", "--split", "tall=0"]
    kinds = {"plain": [], "tiled": tiles, "compressed": [*tiles, "--compress"]}
    for kind, flags in kinds.items():
        run("pack", model.path, store / f"{kind}.pack", *flags)
    return {kind: store / f"{kind}.pack" for kind in kinds}


@pytest.fixture(scope="session")
def weights(store):
    """Every dtype that is coded, and frames that are constant, noise, or no floats."""
    shapes = {
        "bf16": ("BF16", (1204, 4099)),
        "f16": ("F16", (7, 33, 512)),
        "f32": ("F32", (3, 5, 7, 9, 130)),
        "upcast": ("F32", (300, 256)),
        "complex": ("C64", (150, 200)),
        "e4m3": ("F8_E4M3", (500, 400)),
        "e5m2": ("F8_E5M2", (400, 512)),
        **{f"small{n}": ("BF16", (8 * n,)) for n in range(1, 150)},
    }
    others = {"noise": ("BF16", (300, 400)), "ones": ("BF16", (99_000,)), "ids": ("I64", (20_000,))}
    made = Model(store / "weights", shapes | others)
    for seed, (name, (dtype, _)) in enumerate(shapes.items()):
        made.arrays[name] = like_weights(made.arrays[name], dtype, seed)
    made.arrays["upcast"] &= np.uint32(0xFFFF0000)
    made.arrays["ones"] = np.full(99_000, 0x3F80, "u2")
    made.arrays["ids"] = np.arange(20_000, dtype="u8")
    return made.save_safetensors(aligned=True)


@pytest.fixture(scope="session")
def coded(store, weights):
    """The weights as a compressed pack, in the page cache."""
    run("pack", weights.path, store / "coded.pack", "--compress", "--io=buffered")
    return store / "coded.pack"


@pytest.fixture(scope="session")
def store_mount(store, tmp_path_factory):
    """A daemon that many tests share. It keeps its context, which a real GPU is slow to make."""
    point = tmp_path_factory.mktemp("shared") / "mount"
    with mounted(store, point, "keep_gpu", env=environment()):
        yield point


@pytest.fixture(params=["path", "mount"])
def reach(request, store):
    """reach(file in the store) is its plain path in one run of a test, and mounted in another."""
    root = store if request.param == "path" else request.getfixturevalue("store_mount")
    return lambda path: root / path.relative_to(store)


@pytest.fixture(scope="session")
def clients():
    with contextlib.ExitStack() as stack:
        yield stack, []


@pytest.fixture
def client(clients):
    """A client with nothing open or allocated. It is reused, for the same reason."""
    stack, started = clients
    if not started or started[-1].process.poll() is not None:
        started.append(stack.enter_context(Client()))
    yield started[-1]
    started[-1].reset()


class Slow:
    """With `env` and `options`, loading the model takes a second or more until `end()`."""

    def __init__(self, store, switch):
        self.env = faulty(environment(), delay_us=25_000, no_uring=1, path=store, armed=switch)
        self.options = dict(io="direct", threads=1, block_size="256K", cache=0)
        self.mount_options = [f"{key}={value}" for key, value in self.options.items()]
        self.begin, self.end = switch.touch, switch.unlink


@pytest.fixture
def slow(store, tmp_path):
    return Slow(store, tmp_path / "slow")


@pytest.fixture
def serve(store, model, tmp_path):
    """serve(*options, env=...) mounts the store, and returns the daemon and a model's folder."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def make(*options, env=None, of=model, **popen):
            point = tmp_path / f"mount{next(numbers)}"
            daemon = mounted(store, point, *options, env=env or environment(), **popen)
            return stack.enter_context(daemon), point / of.path.name

        yield make


@pytest.fixture
def state(tmp_path):
    """A folder for the double's state."""
    folder = tmp_path / "state"
    folder.mkdir()
    return folder
