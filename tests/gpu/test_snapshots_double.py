"""Snapshots with a driver that refuses or fails, and with two devices."""

import errno
import itertools

import pytest
from faults.inject import sweep
from gpu.harness import Buffer, Client, Double, Refused, environment
from support import run


def sources(client, array, devices=(0,)):
    buffers = [Buffer(client, array.nbytes, device=device) for device in devices]
    for buffer in buffers:
        buffer.expect(array, 0)
        buffer.upload_expected()
    return buffers


def save(client, array, buffers, path):
    client("writer", path, 1)
    for i, buffer in enumerate(buffers):
        client("source", b"w%d" % i, buffer.number, 0, "BF16", array.shape)
    try:
        client("start_writer")
        client("wait_copied", 0)
    finally:
        client("finish")
    for i in range(len(buffers)):
        assert run("cat", path, f"w{i}").stdout == array.tobytes()


@pytest.mark.parametrize("switch", ["no_kernels", "no_pin", "devices"])
def test_it_does_with_what_the_driver_offers(weights, state, tmp_path, switch):
    array = weights.arrays["bf16"][:300]
    with Client(environment(state, **{switch: 2})) as client:
        double = Double(state, client.process.pid)
        buffers = sources(client, array, (0, 1, 0) if switch == "devices" else (0,))
        client("staging", 1 << 40)
        save(client, array, buffers, tmp_path / "a.pack")
        assert bool(double.frames_encoded) == (switch == "devices")
        kept = double.pins, double.allocations, double.modules
        save(client, array, buffers, tmp_path / "a.pack")
        assert (double.pins, double.allocations, double.modules) == kept
        client.reset()
        assert not (double.pins or double.allocations or double.modules or double.events)


def test_any_call_of_the_driver_may_fail(weights, state, tmp_path):
    array = weights.arrays["bf16"][:20]
    with Client(environment(state)) as client:
        double = Double(state, client.process.pid)
        buffers = sources(client, array)
        for call in itertools.count(1):
            client("staging", 1 << 40)
            double.fail_at = double.calls + call
            try:
                save(client, array, buffers, tmp_path / f"{call}.pack")
            except Refused:
                assert not (tmp_path / f"{call}.pack").exists()
            reached, double.fail_at = double.calls >= double.fail_at, 0
            assert not double.in_flight
            client("close")
            if not reached:
                break
    assert call > 20


@pytest.mark.slow
@pytest.mark.parametrize("call", ["alloc", "thread"])
def test_memory_and_threads_may_run_out(weights, tmp_path, call):
    array, armed, pack = weights.arrays["bf16"][:20], tmp_path / "armed", tmp_path / "a.pack"
    for env in sweep(tmp_path, environment(), call=call, armed=armed, errno=errno.ENOMEM):
        with Client(env) as client:
            buffer = sources(client, array)[0]
            armed.touch()
            try:
                client("staging", 1 << 40)
                client("writer", pack, 1)
                client("steady", b"w", buffer.number, 0, "BF16", array.shape)
                client("start_writer")
                client("wait_copied", 0)
                client("finish")
            except Refused:
                assert not pack.exists()
            else:
                assert run("cat", pack, "w").stdout == array.tobytes()
                pack.unlink()
            armed.unlink()
    assert not [*tmp_path.glob(".*")]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [1 << 40, 72 << 20])
def test_several_copiers_and_a_writer_that_is_dropped(weights, tmp_path, limit):
    array = weights.arrays["bf16"]
    with Client() as client:
        buffers = [Buffer(client, array.nbytes, it) for it in ("plain", "host") * 7]
        for i, buffer in enumerate(buffers):
            buffer.expect(array ^ i, 0)
            buffer.upload_expected()

        def start():
            client("staging", limit)
            client("writer", tmp_path / "a.pack", 1)
            for i, buffer in enumerate(buffers):
                verb = "steady" if i % 3 else "source"
                client(verb, b"w%d" % i, buffer.number, 0, "BF16", array.shape)
            client("start_writer")

        start()
        client("close")
        assert not [*tmp_path.glob(".*")]
        start()
        for flags in 1, 0:
            assert int(client("wait_copied", flags)) <= limit
            for buffer in buffers[:: 3 if flags else 1]:
                buffer.wipe()
        client("finish")
    for i in range(len(buffers)):
        assert run("cat", tmp_path / "a.pack", f"w{i}").stdout == (array ^ i).tobytes()
