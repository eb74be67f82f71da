"""While the page cache holds a checkpoint, a mount sends the caller to its source."""

import copy
import errno
import os
import random
import shutil

import pytest
from gpu.harness import Load, Piece, Refused, Way, random_pieces, status, whole
from gpu.models import cast
from support import run

WAYS = Way.LOCAL | Way.IPC | Way.BOUNCE | Way.MOUNT_READ


@pytest.fixture
def warm(store, large, keep_cached):
    made = copy.copy(large)
    made.path = store / "warm"
    keep_cached(made.save_safetensors().path)
    yield made
    shutil.rmtree(made.path)


def way_of(client, folder, pieces, **options):
    client.open(folder, **options)
    return Load(client, pieces).verify().ways & WAYS


def test_the_daemon_has_no_part_in_it(client, warm, serve):
    _, folder = serve(of=warm)
    client.open(folder)
    pieces = whole(warm) + random_pieces(random.Random(0), warm, 12)
    pieces.append(Piece("tall", cast(warm.arrays["tall"], "F32", "BF16"), dtype="BF16"))
    before = status(folder)["delivered_bytes"]
    for allocator in "plain", "vmm", "host":
        report = Load(client, pieces, allocator=allocator).verify()
        assert (report.ways, report.fallback) == (Way.LOCAL, "")
    assert status(folder)["delivered_bytes"] == before


def test_a_small_load_asks_only_for_a_small_checkpoint(client, warm, model, serve, keep_cached):
    _, folder = serve(of=warm)
    keep_cached(model.path)
    assert way_of(client, folder, whole(model)) == Way.MOUNT_READ
    assert way_of(client, folder.with_name(model.path.name), whole(model)) == Way.LOCAL


def test_the_callers_options_hold(client, warm, serve):
    _, folder = serve("exclude=conv", of=warm)
    narrow = cast(warm.arrays["tall"], "F32", "BF16")
    pieces = [Piece("wide", narrow), whole(warm)[-1]]
    options = dict(dtype="BF16", exclude="wide", rename="^tall$=wide")
    assert way_of(client, folder, pieces, **options) == Way.LOCAL
    twice = Piece("wide", cast(narrow, "BF16", "F32"), dtype="F32")
    assert way_of(client, folder, [*pieces, twice], **options) & Way.MOUNT_READ


def test_a_compressed_pack(client, warm, serve, keep_cached):
    run("pack", "--compress", warm.path, pack := warm.path / "model.pack")
    (warm.path / "model.safetensors").unlink()
    keep_cached(pack)
    _, folder = serve(of=warm)
    assert way_of(client, folder / pack.name, whole(warm)) == Way.LOCAL


@pytest.mark.parametrize("option", ["keep_gpu", "io=direct", "rename=^conv$=other", "dtype=F16"])
def test_a_mount_that_adds_something(client, warm, serve, option):
    _, folder = serve(option, of=warm)
    assert way_of(client, folder, [whole(warm)[0], whole(warm)[-1]]) == Way.IPC


def test_bytes_that_the_daemon_holds(client, warm, serve):
    _, folder = serve(of=warm)
    run("warm", folder)
    assert way_of(client, folder, whole(warm)) == Way.IPC
    run("evict", folder)
    assert way_of(client, folder, whole(warm)) == Way.LOCAL


@pytest.mark.parametrize("loaded_before", [False, True])
def test_a_source_that_was_replaced(client, warm, serve, keep_cached, loaded_before):
    _, folder = serve(of=warm)
    client.open(folder)
    load = Load(client, whole(warm))
    if loaded_before:
        assert load.verify().ways == Way.LOCAL
    file = warm.path / "model.safetensors"
    os.replace(shutil.copy(file, warm.path.parent / "next"), file)
    keep_cached(file)
    with pytest.raises(Refused) as refusal:
        load.run()
    assert refusal.value.errno == errno.ESTALE
