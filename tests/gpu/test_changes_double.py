"""A file that changes while the double holds a load still."""

import errno
import os

import pytest
from gpu.harness import Client, Double, Load, Refused, environment, whole
from gpu.models import Model
from support import run, wait_until


@pytest.mark.parametrize("kind", ["safetensors", "pack"])
def test_a_cached_file_that_is_overwritten_midway_is_refused(tmp_path, state, kind):
    model = Model(tmp_path / "model", {"w": ("F32", (4096, 1024))}).save_safetensors()
    file = model.path / "model.safetensors"
    if kind == "pack":
        file = tmp_path / "model.pack"
        run("pack", model.path, file)
    file.read_bytes()
    with Client(environment(state)) as client:
        client.open(file, threads=1)
        load = Load(client, whole(model))
        gpu = Double(state, client.process.pid)
        gpu.stall = 1
        load.start()
        wait_until(lambda: gpu.stalled)
        with file.open("r+b") as writer:
            writer.seek(-(1 << 20), os.SEEK_END)
            writer.write(b"another checkpoint")
        gpu.stall = 0
        with pytest.raises(Refused) as refusal:
            load.wait()
        assert refusal.value.errno == errno.ESTALE
        assert not gpu.in_flight
        client.reset()
