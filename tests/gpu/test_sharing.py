"""One daemon and several clients: what they share, and what happens when one of them stops."""

import contextlib
import errno
import os
import signal
import subprocess

import pytest
from faults.inject import faulty
from gpu.harness import (
    MIB,
    Client,
    Load,
    Refused,
    Way,
    descriptors,
    environment,
    load_whole,
    rank_pieces,
    status,
    wait_for_uploads,
    whole,
)
from support import CKPTFS, wait_until


def check_cancelling(client, model, slow):
    load = Load(client, whole(model))
    for from_callback in [True, False]:
        slow.begin()
        load.start()
        if not from_callback:
            load.cancel()
        with pytest.raises(Refused) as refusal:
            load.wait(cancel_midway=from_callback)
        assert refusal.value.errno == errno.ECANCELED
        slow.end()
        load.buffers[0].check_guards()
        load.verify()


def test_a_cancelled_load_runs_again(model, slow):
    with Client(slow.env) as client:
        client.open(model.path, **slow.options)
        check_cancelling(client, model, slow)


def test_a_cancelled_load_leaves_the_mount_working(client, model, serve, slow):
    _, folder = serve(*slow.mount_options, "keep_gpu", env=slow.env)
    client.open(folder)
    check_cancelling(client, model, slow)
    assert (folder / "tensors" / "conv").read_bytes() == model.arrays["conv"].tobytes()
    client.reset()


def test_a_handled_signal_does_not_fail_a_load(client, model, serve, slow):
    _, folder = serve(*slow.mount_options, "keep_gpu", env=slow.env)
    client.open(folder)
    load = Load(client, whole(model))
    slow.begin()
    client.send("run", load.number)
    wait_for_uploads(folder)
    client.process.send_signal(signal.SIGUSR1)
    slow.end()
    client.receive()
    load.check()
    client.reset()


def test_ranks_read_each_byte_from_disk_once(model, serve):
    _, folder = serve("io=direct", "keep_gpu")
    with contextlib.ExitStack() as stack:
        loads = []
        for rank in range(4):
            client = stack.enter_context(Client())
            client.open(folder)
            loads.append(Load(client, rank_pieces(model, rank, 4)))
        *together, late = loads
        for load in together:
            load.start()
        for load in together:
            assert load.wait().ways == Way.IPC
            load.check()
        late.verify()
        read = status(folder)["disk_bytes"]
        assert model.nbytes - MIB // 16 < read < model.nbytes + MIB // 16
        together[0].verify()
        assert status(folder)["disk_bytes"] == read


@pytest.mark.parametrize("cache", [0, 5 * MIB])
def test_a_cache_smaller_than_the_model(client, model, serve, cache):
    _, folder = serve("io=direct", "keep_gpu", f"cache={cache}")
    for _ in range(2):
        load_whole(client, folder, model)
        assert status(folder)["cached"] <= cache


def test_killed_clients_leak_nothing_and_disturb_nobody(client, model, serve, slow):
    """Set CKPTFS_KILLS for more than a few. With the double, another test makes a hundred."""
    daemon, folder = serve(*slow.mount_options, "keep_gpu", env=slow.env)
    load_whole(client, folder, model)
    wait_until(lambda: status(folder)["open_handles"] <= 1)
    before = descriptors(daemon)
    client.open(folder)
    bystander = Load(client, whole(model))
    for _ in range(int(os.environ.get("CKPTFS_KILLS", 2))):
        with Client() as victim:
            victim.open(folder)
            doomed = Load(victim, whole(model))
            uploaded = status(folder)["uploaded_bytes"]
            bystander.buffers[0].wipe()
            slow.begin()
            doomed.start()
            wait_for_uploads(folder, uploaded)
            bystander.start()
            victim.kill()
            slow.end()
        bystander.wait()
        bystander.check()
    client.reset()
    wait_until(lambda: descriptors(daemon) <= before)
    after = status(folder)
    assert (after["slots_in_use"], after["running_loads"], after["queued_requests"]) == (0, 0, 0)


def test_a_killed_daemon_is_an_error(client, large, store, slow, tmp_path):
    options = [f"-o{option}" for option in slow.mount_options]
    point = tmp_path / "mount"
    point.mkdir()
    env = faulty(slow.env, call="read", at=40, kill=1)  # in its third block
    with subprocess.Popen([CKPTFS, "mount", "-f", store, point, *options], env=env) as daemon:
        try:
            wait_until(lambda: os.path.ismount(point))
            client.open(point / large.path.name)
            load = Load(client, whole(large))
            slow.begin()
            load.start()
            with pytest.raises(Refused, match=large.path.name):
                load.wait()
            assert daemon.wait() == -signal.SIGKILL
            load.buffers[0].check_guards()
        finally:
            daemon.kill()
            client.reset()
            subprocess.run([CKPTFS, "umount", point], check=True)
    load_whole(client, large.path, large)


def test_a_daemon_without_a_gpu(client, large, serve):
    _, folder = serve(of=large, env={**environment(), "CUDA_VISIBLE_DEVICES": ""})
    for allocator in ["plain", "vmm"]:
        report = load_whole(client, folder, large, allocator=allocator)
        assert report.ways == Way.MOUNT_READ
        assert "NO_DEVICE" in report.fallback
