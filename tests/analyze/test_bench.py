import itertools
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
        command = [CKPTFS, "bench", file.name, "--validate", "--threads=" + "2," * 200 + "2"]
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
    assert tuning["bytes_per_second"] >= tuning["start_bytes_per_second"] > 0
    assert list(tuning["ceilings"]) == ["disk", "CPU", "PCIe"][: 2 if device == "cpu" else 3]
    assert tuning["limit"] in tuning["ceilings"]
    flags = [f"--{option}" for option in tuning["options"].split(",")]
    run("bench", tmp_path, *SMALL, *flags)
    assert not list(tmp_path.iterdir())


def test_tuning_adds_threads_to_slow_storage_and_blames_it(tmp_path):
    slow = faulty(delay_us=20_000, no_uring=1, path=tmp_path)
    flags = "--size=16M", "--tune", "--budget=20", "--threads=1", "--block_size=4M"
    text = run("bench", tmp_path, *flags, env=slow).stdout.decode()
    assert "Limit: disk" in text
    assert int(text.rpartition("threads=")[2]) > 1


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
