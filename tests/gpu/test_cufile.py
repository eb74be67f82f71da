"""io=gds, in libcufile's compatibility mode. With a real GPU, libcufile.so.0 must be installed."""

import random

import pytest
from gpu.harness import Client, Load, Piece, Way, cufile_environment, random_pieces, whole
from gpu.models import cast


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """libcufile writes a log where it runs."""
    with Client(cufile_environment(), cwd=tmp_path_factory.mktemp("cufile")) as started:
        yield started
        started.reset()


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_whole_tensors_go_through_cufile(client, model, allocator):
    client.open(model.path, io="gds")
    assert Load(client, whole(model), allocator=allocator).verify().ways == Way.LOCAL | Way.CUFILE


def test_the_daemon_uses_it_for_imported_memory(client, model, serve, tmp_path):
    client.open(serve("io=gds", "keep_gpu", env=cufile_environment(), cwd=tmp_path)[1])
    load = Load(client, whole(model))
    for _ in range(2):
        assert load.verify().ways == Way.IPC | Way.CUFILE
    client.reset()


def test_a_mixture_of_both_roads(client, model):
    client.open(model.path, io="gds")
    Load(client, whole(model) + random_pieces(random.Random(3), model, 15)).verify()


def test_what_needs_the_cpu_takes_the_usual_road(client, model, packs):
    narrow = Piece("tall", cast(model.arrays["tall"], "F32", "BF16"), dtype="BF16")
    transposed = Piece("wide", model.arrays["wide"], strides=[2, 2 * 1201])
    for path, pieces, allocator in [
        (model.path, [narrow, transposed], "plain"),
        (model.path, whole(model), "host"),
        (packs["plain"], whole(model), "plain"),
    ]:
        client.open(path, io="gds")
        assert Load(client, pieces, allocator=allocator).verify().ways == Way.LOCAL
