"""Awkward systems on which a load must still succeed, and a failing disk on which it must not."""

import contextlib
import errno
import resource

import pytest
from faults.attempts import Attempt, existing
from faults.inject import faulty
from gpu.harness import Client, environment, status, whole
from gpu.ioctls import libc
from gpu.models import Model
from support import run

PR_CAPBSET_DROP, CAP_IPC_LOCK = 24, 14
CONDITIONS = {
    "short reads": dict(short=1),
    "interrupted reads": dict(eintr=1, no_uring=1),
    "io_uring blocked": dict(no_uring=1),
    "O_DIRECT refused at once": dict(no_direct="open"),
    "O_DIRECT refused on reading": dict(no_direct="io"),
}


def limited(kind, most):
    def prepare():
        resource.setrlimit(kind, (most, most))
        libc.prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK, 0, 0, 0)  # or root could lock any amount

    return dict(preexec_fn=prepare)


def load_all(jobs, env=None, reach=lambda path: path, options=(), **popen):
    with Client(env, **popen) as client:
        for path, pieces in jobs.values():
            Attempt(client, pieces, ["plain", "host"]).succeed(reach(path), **dict(options))
            client.reset()


def load_all_mounted(jobs, mount, *options, **popen):
    root = jobs["pack"][0].parent
    point = mount(root, "keep_gpu", *options, **popen)
    load_all(jobs, reach=lambda path: point / path.relative_to(root))
    return status(point)["paths"]


@pytest.mark.parametrize("io", ["auto", "direct", "buffered"])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_path(jobs, condition, io):
    load_all(jobs, faulty(environment(), **CONDITIONS[condition]), options={"io": io})


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_mount(jobs, mount, condition):
    switches = CONDITIONS[condition]
    paths = load_all_mounted(jobs, mount, "io=direct", env=faulty(environment(), **switches))
    assert "pread" in paths
    assert "no_uring" not in switches or "io_uring" not in paths
    assert "no_direct" not in switches or "buffered" in paths


def test_no_memory_may_be_locked(jobs, mount, tmp_path):
    """The limit stops io_uring, and the double plays a driver that it stops too."""
    popen = dict(env=environment(no_pin=1), **limited(resource.RLIMIT_MEMLOCK, 0))
    load_all(jobs, options={"io": "direct"}, **popen)
    load_all_mounted(jobs, mount, "io=direct", **popen)

    # Only a load of more than a few blocks tries to pin them.
    model = Model(tmp_path / "large", {"w": ("F32", (4096, 1024))}, ballast=True).save_safetensors()
    point = mount(model.path, "io=direct", **popen)
    load_all({"large": (point, whole(model))})
    assert "unpinned" in status(point)["paths"]


def test_more_shards_than_descriptors(tmp_path, mount):
    source = tmp_path / "shards"
    pieces = []
    for shard in range(150):
        model = Model(source, {f"t{shard}": ("F32", (2000,))}, shard)
        pieces += whole(model.save_safetensors(f"model-{shard}.safetensors"))
    popen = dict(env=environment(), **limited(resource.RLIMIT_NOFILE, 40))
    point = mount(source, "io=direct", "keep_gpu", **popen)
    with Client(**popen) as client:
        attempt = Attempt(client, pieces, ["plain", "host"])
        attempt.succeed(source, io="direct")
        attempt.succeed(point)
        client.reset()


@pytest.mark.parametrize("most", range(6, 16))
def test_too_few_descriptors_is_no_worse_than_an_error(jobs, most):
    path, pieces = jobs["dcp"]
    with Client(**limited(resource.RLIMIT_NOFILE, most)) as client:
        attempt = Attempt(client, pieces, ["plain"])
        failure = attempt.survive(contextlib.nullcontext(), path, io="direct")
        assert not failure or failure.errno == errno.EMFILE
        client.reset()


@pytest.mark.parametrize("kind", ["safetensors", "pack", "dcp", "zstd", "torch"])
def test_a_failing_disk_is_named_and_not_remembered(jobs, mount, tmp_path, kind):
    path, pieces = jobs[kind]
    armed = tmp_path / "armed"
    env = faulty(environment(), call="read", at=1, onward=1, armed=armed, path=path)
    points = [mount(path, "io=direct", *more, env=env) for more in ([], ["keep_gpu"])]
    for point in points:
        run("ls", point)
    with Client(env) as client:
        attempt = Attempt(client, pieces, ["plain"])
        for source in [path, *points]:
            failure = attempt.survive(existing(armed), source)
            assert failure.errno == errno.EIO and path.name in failure.strerror
            attempt.succeed(source)
        client.reset()
