"""Parts of the driver that cannot be relied on, or that disturb other users of a context."""

import errno

import pytest
from gpu import ioctls
from gpu.harness import Buffer, Client, Double, Load, Refused, environment, load_whole, whole
from gpu.models import Model
from support import run


@pytest.mark.parametrize(
    ("switches", "batched"), [({}, True), ({"no_batch": 1}, True), ({"major": 10}, False)], ids=str
)
def test_small_copies_arrive_with_or_without_batches(tmp_path, state, switches, batched):
    shapes = {f"t{i}": ("BF16", (5000 + i,)) for i in range(900)}
    model = Model(tmp_path / "model", shapes).save_safetensors()
    with Client(environment(state, **switches)) as client:
        load_whole(client, model.path, model)
        assert bool(Double(state, client.process.pid).batches_made) == batched


def test_a_bad_handle_leaves_the_daemons_context_alone(client, model, serve, state):
    daemon, folder = serve("keep_gpu", env=environment(state))
    load_whole(client, folder, model)
    place = ioctls.place(Buffer(client, 4096), 0)
    place.handle[:] = bytes(range(64))
    with ioctls.opened(folder / "tensors" / "bytes") as fd, pytest.raises(Refused) as refusal:
        ioctls.call(fd, ioctls.LoadCall(buffer=place, length=16))
    assert refusal.value.errno == errno.ENODEV
    load_whole(client, folder, model)
    assert Double(state, daemon.pid).contexts_made == 1


def test_with_a_named_stream_nothing_spoils_a_capture(model, state, tmp_path):
    array = model.arrays["conv"]
    with Client(environment(state)) as client:
        client.open(model.path)
        load = Load(client, whole(model))
        source = Buffer(client, array.nbytes)
        source.expect(array, 0)
        source.upload_expected("queue")
        gpu = Double(state, client.process.pid)
        gpu.capturing = 1
        client("writer", tmp_path / "a.pack", 0)
        client("source", b"conv", source.number, 0, "F32", array.shape)
        client("writer_after_stream", 0)
        client("finish")
        client("after_stream", load.number, 0)
        load.run()
        gpu.capturing = 0
        load.check()
    assert run("cat", tmp_path / "a.pack", "conv").stdout == array.tobytes()
