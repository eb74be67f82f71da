"""Commands wait for few answers in a row, however many tensors or steps there are."""

import contextlib
import json
import threading

import numpy as np
from formats import craft
from mount.kit import names
from remote.kit import MIB, put_model
from remote.servers import files_of
from safetensors.numpy import save_file
from support import run


def test_small_tensors_share_their_requests(serve, tmp_path):
    save_file({f"t{i}": np.full(64, i, "f4") for i in range(5000)}, tmp_path / "m.safetensors")
    server = serve(files_of(tmp_path))
    found = json.loads(run("stats", f"{server.url}/m.safetensors", "--json").stdout)["tensors"]
    assert {name: it["mean"] for name, it in found.items()} == {f"t{i}": i for i in range(5000)}
    assert sum(request.path == "/m.safetensors" for request in server.requests) < 10


def test_crcs_need_no_further_requests(serve, tmp_path):
    data = np.random.default_rng(0).bytes(17 * MIB)
    # Thus the pack's batches end in the middle of the stretches whose CRCs are noted.
    weight = craft.tensor([len(data)], offset=6000, count=6000 + len(data))
    (tmp_path / "m.pt").write_bytes(craft.torch_zip({"w": weight}, bytes(6000) + data))
    server = serve(files_of(tmp_path))
    run("pack", f"{server.url}/m.pt", tmp_path / "m.pack")
    assert run("cat", tmp_path / "m.pack", "w").stdout == data
    ranges = [request.range for request in server.requests if request.path == "/m.pt"]
    assert not [it for it in ranges if MIB < it[0] < 16 * MIB and it[1] - it[0] == 32 * 1024]


def test_a_runs_steps_are_asked_for_together(minio, s3, proxy):
    steps = [put_model(minio, f"{s3}/run/step{i}", np.zeros(4, "f4")) for i in range(8)]
    listings, headers = threading.Barrier(8, timeout=15), threading.Barrier(7, timeout=15)

    def wait_for_the_others(request):
        with contextlib.suppress(threading.BrokenBarrierError):
            if "prefix=run%2Fstep" in request.target:
                listings.wait()
            elif request.path.endswith(".safetensors") and "step0" not in request.path:
                headers.wait()

    proxy.fault = wait_for_the_others
    found = json.loads(run("ls", f"{s3}/run", "--json").stdout)["checkpoints"]
    assert [(it["path"], it["nbytes"]) for it in found] == [(step, 16) for step in steps]
    assert not listings.broken
    assert not headers.broken


def test_a_mount_asks_for_a_runs_steps_together(minio, s3, proxy, mount):
    for i in range(8):
        put_model(minio, f"{s3}/run/step{i}", np.zeros(4, "f4"))
    together, asked = threading.Barrier(8, timeout=15), set()

    def wait_for_the_others(request):
        if "prefix=run%2Fstep" in request.target and request.target not in asked:
            asked.add(request.target)
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait()

    proxy.fault = wait_for_the_others
    assert len(names(mount(f"{s3}/run"))) == 8
    assert not together.broken
