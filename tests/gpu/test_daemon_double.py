"""What only the double can arrange or see: failing drivers, several GPUs, stalls and leaks."""

import errno
import random

import pytest
from gpu.harness import (
    BALLAST,
    Client,
    Double,
    Load,
    Piece,
    Refused,
    Way,
    descriptors,
    environment,
    load_whole,
    random_pieces,
    rank_pieces,
    sliced,
    status,
    whole,
)
from support import wait_until


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_the_context_is_gone_when_a_load_returns(client, large, serve, state, allocator):
    daemon, folder = serve(of=large, env=environment(state))
    for made in [1, 2]:
        client.open(folder)
        Load(client, whole(large), allocator=allocator).run()
        gpu = Double(state, daemon.pid)
        assert (gpu.held(), gpu.contexts_made) == ({}, made)
    client.reset()


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_a_small_load_makes_no_context(client, large, serve, allocator):
    _, folder = serve(of=large)
    client.open(folder)
    small = Load(client, whole(large)[:-1], allocator=allocator)
    report = small.verify()
    assert (report.ways, report.fallback) == (Way.MOUNT_READ, "")
    assert status(folder)["uploaded_bytes"] == 0

    # One of a series does, and the last gives it back however small it is.
    first = Load(client, whole(large)[:1], 1)
    client("expect_more", 1)
    assert first.verify().ways == Way.IPC
    assert small.run().ways == (Way.IPC if allocator == "plain" else Way.BOUNCE)
    assert status(folder)["open_gpus"] == 0


def test_keep_gpu_keeps_the_context_but_no_import(client, model, serve, state):
    daemon, folder = serve("keep_gpu", env=environment(state))
    for _ in range(2):
        load_whole(client, folder, model)
    gpu = Double(state, daemon.pid)
    assert (gpu.contexts, gpu.contexts_made) == (1, 1)
    assert (gpu.imports, gpu.imports_made, gpu.in_flight) == (0, 2, 0)


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_the_library_gives_back_all_that_it_took(model, reach, state, allocator):
    with Client(environment(state)) as client:
        load_whole(client, reach(model.path), model, allocator=allocator)
        # One context and one stream are the client's own.
        assert Double(state, client.process.pid).held() == {"contexts": 1, "streams": 1}


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
@pytest.mark.parametrize(
    ("in_daemon", "in_client", "cause"),
    [
        ({"devices": 0}, {}, "NO_DEVICE"),
        ({"exclusive": 1}, {}, "DEVICE_UNAVAILABLE"),
        ({"no_import": 1}, {}, "MAP_FAILED"),
        ({"fatal": 1}, {}, "ILLEGAL_ADDRESS"),
        ({}, {"no_export": 1}, "NOT_SUPPORTED"),
    ],
    ids=str,
)
def test_fallbacks(large, serve, in_daemon, in_client, cause, allocator):
    _, folder = serve(of=large, env=environment(**in_daemon))
    with Client(environment(**in_client)) as client:
        report = load_whole(client, folder, large, allocator=allocator)
    assert report.ways == Way.MOUNT_READ
    assert cause in report.fallback


def test_a_context_that_dies_midway(client, model, serve, state):
    daemon, folder = serve("keep_gpu", env=environment(state, stall=1))
    client.open(folder)
    load = Load(client, whole(model))
    load.start()
    gpu = Double(state, daemon.pid)
    wait_until(lambda: gpu.stalled)
    gpu.fatal, gpu.stall = 1, 0
    report = load.wait()
    load.check()
    assert report.ways & Way.MOUNT_READ and "ILLEGAL_ADDRESS" in report.fallback
    assert report.bytes == model.nbytes
    assert gpu.held() == {}
    assert load.verify().ways == Way.MOUNT_READ
    client.reset()


def test_refused_pinning(large, serve):
    _, folder = serve(of=large, env=environment(no_pin=1))
    with Client(environment(no_pin=1)) as client:
        assert load_whole(client, folder, large).ways == Way.IPC | Way.UNPINNED
        assert load_whole(client, large.path, large).ways == Way.LOCAL | Way.UNPINNED


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_a_pitch_past_the_devices_limit(model, serve, allocator):
    env = environment(max_pitch=4096)
    _, folder = serve("keep_gpu", env=env)
    with Client(env) as client:
        for path in [model.path, folder]:
            client.open(path)
            pieces = [sliced(model, "wide", (slice(None), slice(5, 505)), [8192, 2])]
            pieces.append(sliced(model, "wide", (slice(None), slice(5, 505))))
            Load(client, pieces, allocator=allocator).verify()


def visible(devices, state=None):
    return {**environment(state, devices=4), "CUDA_VISIBLE_DEVICES": devices}


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_one_load_onto_several_gpus_that_each_side_numbers_differently(
    model, serve, state, allocator
):
    daemon, folder = serve("keep_gpu", env=visible("1,2,0,3", state))
    with Client(visible("3,0,1")) as client:
        for path in [model.path, folder]:
            client.open(path)
            load = Load(client)
            for device in range(3):
                load.place(rank_pieces(model, device, 3), device=device, allocator=allocator)
            assert not load.verify().fallback
    assert Double(state, daemon.pid).contexts == 3


@pytest.mark.parametrize("seed", range(4))
def test_one_threads_lanes_serve_several_gpus_by_every_way(model, seed):
    draw = random.Random(seed)
    with Client(environment(devices=2)) as client:
        client.open(model.path, threads=1)
        load = Load(client)
        for device in 0, 1, 0:
            load.place(random_pieces(draw, model, 6), device=device)
        load.place(whole(model), device=seed % 2)
        load.verify()


def test_a_gpu_that_the_daemon_cannot_see(large, serve):
    _, folder = serve(of=large, env=visible("0"))
    with Client(visible("1,0")) as client:
        report = load_whole(client, folder, large, device=0)
        assert report.ways == Way.MOUNT_READ and "UUID" in report.fallback
        assert load_whole(client, folder, large, device=1).ways == Way.IPC


def test_stalled_loads_starve_nobody(large, serve, state):
    env = environment(state, devices=2, stall=1, stall_device=1)
    daemon, folder = serve("io=direct", "threads=2", "cache=8M", of=large, env=env)
    with Client(environment(devices=2)) as stuck, Client(environment(devices=2)) as free:
        stuck.open(folder)
        loads = [Load(stuck, whole(large), number, device=1) for number in range(12)]
        for load in loads:
            load.start()
        gpu = Double(state, daemon.pid)
        try:
            wait_until(lambda: gpu.stalled >= len(loads))
            assert load_whole(free, folder, large).ways == Way.IPC
            assert "wide" in [file.name for file in (folder / "tensors").iterdir()]
            assert (folder / "tensors" / "wide").read_bytes() == large.arrays["wide"].tobytes()
            assert status(folder)["running_loads"] == len(loads)
        finally:
            gpu.stall = 0
        for load in loads:
            load.wait()
            load.check()


def test_a_hundred_clients_killed_with_copies_in_flight(large, serve, state):
    daemon, folder = serve("io=direct", "cache=8M", of=large, env=environment(state, devices=2))
    pieces = [sliced(large, "wide", (slice(None), slice(0, 100))), BALLAST]
    with Client(environment(devices=2)) as survivor:
        survivor.open(folder)
        bystander = Load(survivor, [*pieces, Piece("conv", large.arrays["conv"])], device=1)
        bystander.verify()
        gpu = Double(state, daemon.pid)
        counts = []
        for turn in range(100):
            with Client() as victim:
                victim.open(folder)
                doomed = Load(victim, pieces, allocator=["plain", "vmm"][turn % 2])
                gpu.stall = 1
                try:
                    doomed.start()
                    wait_until(lambda: gpu.stalled)
                    victim.kill()
                    assert bystander.verify().ways == Way.IPC
                finally:
                    gpu.stall = 0
            assert (gpu.imports, gpu.in_flight) == (0, 0)
            counts.append(descriptors(daemon))
    # Each of the daemon's threads may come to own a ring.
    assert counts[-1] <= max(counts[:20]) + 4
    wait_until(lambda: not gpu.held() and status(folder)["open_handles"] <= 1)
    after = status(folder)
    assert (after["slots_in_use"], after["running_loads"], after["queued_requests"]) == (0, 0, 0)


def test_a_dead_context_in_the_client_is_an_error(model, reach, state):
    with Client(environment(state)) as client:
        client.open(reach(model.path))
        load = Load(client, whole(model))
        Double(state, client.process.pid).fatal = 1
        with pytest.raises(Refused, match="ILLEGAL_ADDRESS") as refusal:
            load.run()
        assert refusal.value.errno == errno.ENODEV
