"""Fails each call of a small load in turn. The sanitizers' build adds the check for leaks."""

import contextlib
import itertools
import os
import subprocess

import pytest
from faults.attempts import Attempt, existing
from faults.inject import sweep
from gpu.harness import Client, Double, Refused, descriptors, environment, lay_out, status, whole
from gpu.models import Model
from support import CKPTFS, run, wait_until

CALLS = ["alloc", "open", "read", "thread"]
FORMATS = ["safetensors", "pack", "dcp", "zstd", "torch"]


def sweep_client(tmp_path, call, path, pieces, allocators, **options):
    armed = tmp_path / "armed"
    for env in sweep(tmp_path, environment(), call=call, armed=armed):
        with Client(env) as client:
            attempt = Attempt(client, pieces, allocators)
            before = descriptors(client.process)
            attempt.survive(existing(armed), path, **options)
            assert descriptors(client.process) == before
            client.reset()


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.slow
def test_a_load_from_a_path(jobs, tmp_path, kind):
    sweep_client(tmp_path, ",".join(CALLS), *jobs[kind], ["plain", "host"], io="direct")


@pytest.mark.slow
def test_a_load_from_a_mount(jobs, tmp_path, mount):
    path, pieces = jobs["safetensors"]
    point = mount(path.parent, env=environment())
    sweep_client(tmp_path, ",".join(CALLS), point / path.name, pieces, ["plain", "vmm", "host"])
    assert status(point)["running_loads"] == 0


def browse(folder, piece):
    assert "tensors" in os.listdir(folder)
    assert (folder / "tensors" / piece.name).read_bytes() == piece.array.tobytes()
    assert piece.name in (folder / "summary").read_text()


@pytest.mark.parametrize(("kind", "from_the_start"), [("safetensors", True), ("dcp", False)])
@pytest.mark.slow
def test_the_daemon(jobs, tmp_path, kind, from_the_start):
    """It stops with a message, or outlives the fault and works as if there had been none."""
    path, pieces = jobs[kind]
    armed, point = tmp_path / "armed", tmp_path / "mount"
    point.mkdir()
    command = [CKPTFS, "mount", "-f", path, point, "-oio=direct"]
    command += ["-okeep_gpu"] * (kind == "dcp")  # so that the daemon uploads
    with Client() as client:
        attempt = Attempt(client, pieces, ["plain"])
        for env in sweep(tmp_path, environment(), call=",".join(CALLS), armed=armed):
            if from_the_start:
                armed.touch()
            with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as daemon:
                try:
                    check_daemon(daemon, point, attempt, armed)
                finally:
                    daemon.kill()
                    subprocess.run(["umount", "-l", point], capture_output=True, check=False)
                    print(daemon.stderr.read(), end="")
        client.reset()


def check_daemon(daemon, point, attempt, armed):
    wait_until(lambda: daemon.poll() is not None or os.path.ismount(point))
    if daemon.poll() is not None:
        message = daemon.stderr.read()
        assert daemon.returncode == 2 and "ckptfs" in message, message
        return
    armed.touch()
    with contextlib.suppress(OSError):
        browse(point, attempt.pieces[0])
    attempt.survive(contextlib.nullcontext(), point)
    armed.unlink()
    try:
        browse(point, attempt.pieces[0])
        attempt.succeed(point)
        assert status(point)["running_loads"] == 0
        run("umount", point)
        assert daemon.wait(60) == 0
    except (OSError, AssertionError):
        # libfuse ends the session when a new thread cannot get its buffer.
        if daemon.wait(10) != 2 or "failed to allocate read buffer" not in daemon.stderr.readline():
            raise


@contextlib.contextmanager
def failing(gpu, switch, count, reached):
    at = gpu.calls + count
    setattr(gpu, switch, at)
    try:
        yield
    finally:
        reached.append(gpu.calls >= at)
        gpu.fail_at = gpu.fatal_at = gpu.fatal = 0


@pytest.mark.parametrize("switch", ["fail_at", "fatal_at"])
@pytest.mark.parametrize("where", ["path", "client of a mount", "daemon"])
def test_cuda_calls(jobs, tmp_path, mount, where, switch):
    sweep_cuda(*jobs["safetensors"], tmp_path, mount, where, switch, ["plain", "vmm"])


@pytest.mark.parametrize("switch", ["fail_at", "fatal_at"])
@pytest.mark.parametrize("where", ["path", "daemon"])
def test_cuda_calls_of_a_load_large_enough_to_pin(tmp_path, mount, where, switch):
    (tmp_path / "large").mkdir()
    model = Model(
        tmp_path / "large/model", {"w": ("F32", (2304, 1024))}, ballast=True
    ).save_safetensors()
    path = sweep_cuda(
        model.path, whole(model), tmp_path, mount, where, switch, ["plain"], threads=1
    )
    if (where, switch) == ("daemon", "fail_at"):
        assert "unpinned" in status(path)["paths"]


def sweep_cuda(path, pieces, tmp_path, mount, where, switch, allocators, **options):
    """Returns the path that was loaded."""
    states = [tmp_path / "client", tmp_path / "daemon"]
    for folder in states:
        folder.mkdir()
    if where != "path":
        settings = [f"{key}={value}" for key, value in options.items()]
        path, options = mount(path.parent, *settings, env=environment(states[1])) / path.name, {}
    with Client(environment(states[0])) as client:
        attempt = Attempt(client, pieces, allocators)
        attempt.succeed(path)
        gpus = [Double(folder, int(file.name)) for folder in states for file in folder.iterdir()]
        before, reached = [gpu.held() for gpu in gpus], []
        for count in itertools.count(1):
            print(count, end=" ")
            failure = attempt.survive(
                failing(gpus[where == "daemon"], switch, count, reached), path, **options
            )
            assert not failure or where != "daemon", "the client should have uploaded instead"
            assert [gpu.held() for gpu in gpus] == before
            if not reached[-1]:
                break
        assert count > 10
        attempt.succeed(path)
        client.reset()
    return path


@pytest.mark.parametrize("switch", ["fail_at", "fatal_at"])
def test_cuda_calls_while_saving(jobs, tmp_path, switch):
    pieces = jobs["safetensors"][1][:2]
    state, pack = tmp_path / "state", tmp_path / "out" / "saved.pack"
    state.mkdir()
    pack.parent.mkdir()
    with Client(environment(state)) as client:
        buffer, offsets = lay_out(client, pieces)
        buffer.upload_expected()
        gpu = Double(state, client.process.pid)
        before, reached = gpu.held(), []
        for count in itertools.count(1):
            try:
                with failing(gpu, switch, count, reached):
                    client("writer", pack, 0)
                    for piece, at in zip(pieces, offsets, strict=True):
                        place = buffer.number, at
                        client("source", piece.name.encode(), *place, "U8", [piece.array.nbytes])
                    client("finish")
            except Refused:
                assert reached[-1]
                client("close")
            else:
                for piece in pieces:
                    assert run("cat", pack, piece.name).stdout == piece.array.tobytes()
                pack.unlink()
            assert not list(pack.parent.iterdir()) and gpu.held() == before
            if not reached[-1]:
                break
        assert count > 10
