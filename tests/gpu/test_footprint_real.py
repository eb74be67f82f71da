"""The daemon's GPU memory, as a server that sizes its cache would see it."""

from gpu.harness import MIB, Load, whole


def taken_by_a_load(client, model, folder):
    client.open(folder)
    load = Load(client, whole(model))
    before = int(client("free_memory"))
    load.run()
    taken = before - int(client("free_memory"))
    load.check()
    client.reset()
    return taken


def test_gone_when_a_load_returns(client, large, serve):
    assert taken_by_a_load(client, large, serve(of=large)[1]) < 8 * MIB


def test_kept_with_keep_gpu(client, model, serve):
    _, folder = serve("keep_gpu")
    assert taken_by_a_load(client, model, folder) > 32 * MIB
    assert taken_by_a_load(client, model, folder) < 8 * MIB
