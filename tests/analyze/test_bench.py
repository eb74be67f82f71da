import itertools
import json
import mmap
import os
import signal
import subprocess
import tempfile

import pytest
from analyze.files import report
from faults.inject import faulty
from support import BUILD, CKPTFS, refusal, run, wait_until

SMALL = "--size=9M", "--loops=1"


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "tests" / "gpu" / "double"))
    monkeypatch.setenv("FAKE_CUDA_DEVICES", "2")


def test_every_combination_runs_and_the_file_goes(tmp_path):
    lists = "--block_size=12K,1M", "--queue_depth=1,4", "--threads=1", "--threads=3"
    found = report("bench", tmp_path, *SMALL, *lists, "--overlap=yes,no", "--validate")
    keys = "test", "block_size", "queue_depth", "threads", "overlap"
    blocks, rest = (12 << 10, 1 << 20), ((1, 3), (True, False))
    assert sorted(tuple(row[key] for key in keys) for row in found["results"]) == sorted(
        [
            *itertools.product(["read"], blocks, (1, 4), *rest),
            *itertools.product(["write"], blocks, [1], *rest),
        ]
    )
    for row in found["results"]:
        assert row["bytes"] == 9 << 20
        assert row["bytes_per_second"] == pytest.approx(row["bytes"] / row["seconds"], rel=1e-3)
        assert row["queue_depth"] > 1 or "io_uring" not in row["way"]
    assert not list(tmp_path.iterdir())


def test_a_file_is_only_read(tmp_path):
    path, data = tmp_path / "file", os.urandom(5_000_001)
    path.write_bytes(data)
    before = path.stat().st_ctime_ns
    rows = report("bench", path, "--validate", "--io=direct,buffered")["results"]
    assert [(row["test"], row["bytes"]) for row in rows] == [("read", len(data))] * 2
    assert rows[1]["way"].startswith("buffered")
    assert "only read" in refusal("bench", path, "--write")
    assert (path.read_bytes(), path.stat().st_ctime_ns) == (data, before)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.usefixtures("gpus")
def test_pairs_run_together(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders:
        folder.mkdir()
    flags = *SMALL, "--device=cuda:1,cuda:0,cpu", "--overlap=yes,no", "--validate"
    rows = report("bench", *folders, *flags)["results"]
    assert len(rows) == 4
    for row in rows:
        pairs = [(target["path"], target["device"]) for target in row["targets"]]
        assert pairs == list(zip(map(str, folders), ["cuda:1", "cuda:0", "cpu"], strict=True))
        assert row["bytes"] == 27 << 20
        assert row["seconds"] >= max(target["seconds"] for target in row["targets"])
    assert run("bench", *folders, *flags).stdout.count(b"total") == 4


def test_validation_notices_wrong_bytes():
    """Stores through a mapping change a tmpfs file's bytes, but not its times."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(16 << 20)
        command = [CKPTFS, "bench", file.name, "--validate", "--threads=" + "2," * 4000 + "2"]
        with mmap.mmap(file.fileno(), 0) as memory:
            memory[0] = 1
            with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
                while process.poll() is None:
                    memory[:8] = os.urandom(8)
                assert b"validation failed" in process.stderr.read()
    assert process.returncode == 2


@pytest.mark.usefixtures("gpus")
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_tuning_gives_options_that_mount_takes(tmp_path, device):
    found = report("bench", tmp_path, "--size=16M", "--tune", "--budget=2", "--device", device)
    tuning = found["tuning"]
    assert min(tuning["bytes_per_second"], tuning["start_bytes_per_second"]) > 0
    chosen = dict(option.split("=") for option in tuning["options"].split(","))
    tried = {(str(row["threads"]), str(row["queue_depth"])) for row in found["results"]}
    assert (chosen["threads"], chosen["queue_depth"]) in tried
    assert list(tuning["ceilings"]) == ["disk", "CPU", "PCIe"][: 2 if device == "cpu" else 3]
    assert tuning["limit"] in tuning["ceilings"]
    assert "io=direct" not in tuning["options"]  # it would make a mount reread warm files
    flags = [f"--{option}" for option in tuning["options"].split(",")]
    run("bench", tmp_path, *SMALL, *flags)
    assert not list(tmp_path.iterdir())


def test_tuning_follows_its_measurements_and_blames_slow_storage(tmp_path):
    """Whatever the timings are, a trial leads only when it is 5% faster than the leader."""
    slow = faulty(delay_us=100_000, no_uring=1, path=tmp_path)
    flags = "--size=5M", "--tune", "--budget=600", "--threads=1", "--block_size=4M", "--json"
    found = json.loads(run("bench", tmp_path, *flags, env=slow).stdout)
    keys = "io", "block_size", "queue_depth", "threads"
    start = leader = found["results"][0]
    for row in found["results"][1:]:
        assert sum(row[key] != leader[key] for key in keys) == 1
        if row["bytes_per_second"] >= 1.05 * leader["bytes_per_second"]:
            leader = row
    assert 2 in [row["threads"] for row in found["results"]]
    threads = int(found["tuning"]["options"].rpartition("threads=")[2])
    assert threads in (start["threads"], leader["threads"])
    assert found["tuning"]["limit"] == "disk"


@pytest.mark.usefixtures("gpus")
def test_cufile_beside_the_pinned_path(tmp_path, monkeypatch):
    """The stand-in for libcufile admits to a fallback, so no row may claim GDS."""

    def ways(*flags):
        rows = report("bench", tmp_path, *SMALL, "--read", "--validate", *flags)["results"]
        return [[way for way in ("cufile", "gds") if way in row["way"]] for row in rows]

    assert ways("--device=cuda:0", "--io=direct,gds") == [[], ["cufile"]]
    assert ways("--device=cpu", "--io=gds") == [[]]
    monkeypatch.setenv("FAKE_CUFILE", "failed_reads")
    assert ways("--device=cuda:0", "--io=gds") == [[]]
    monkeypatch.setenv("FAKE_CUFILE", "no_start")
    assert "libcufile" in refusal("bench", tmp_path, *SMALL, "--device=cuda:0", "--io=gds")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_removes_the_file(tmp_path, number):
    command = [CKPTFS, "bench", tmp_path, "--size=64M", "--loops=1000"]

    def listen():  # a shell's background jobs inherit an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, preexec_fn=listen) as process:
        wait_until(lambda: any(tmp_path.iterdir()))
        process.send_signal(number)
    assert process.returncode == -number
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size=0", "size"),
        ("--loops=0", "loops"),
        ("--threads=1,,2", "threads"),
        ("--io=fast", "io"),
        ("--overlap=maybe", "neither yes nor no"),
        ("--device=tpu", "tpu"),
        ("--tune --threads=1,2", "one value"),
        ("--budget=5", "needs --tune"),
        ("/dev/null", "neither a regular file nor a folder"),
        ("absent", "No such file"),
        ("empty", "is empty"),
        (". --device=cpu,cpu,cpu", "do not pair up"),
    ],
)
def test_refusals(tmp_path, flags, message):
    (tmp_path / "empty").touch()
    assert message in refusal("bench", ".", *SMALL, *flags.split(), cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]
