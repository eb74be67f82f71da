"""One checkpoint's directory, as programs use it."""

import errno
import io
import itertools
import mmap
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from mount.kit import (
    MIB,
    VIEWS,
    filled,
    manifest,
    names,
    noise,
    opened,
    read_direct,
    read_mapped,
    save,
    save_columns,
    status,
)
from support import corpus_case, run, wait_until

MATRIX = noise(1, 3001, 2503)  # 30 MB: several blocks, and nothing aligned


@pytest.fixture(scope="module")
def columns(tmp_path_factory):
    return save_columns(tmp_path_factory.mktemp("source") / "columns", "w", MATRIX, 7)


@pytest.mark.parametrize("io_mode", ["auto", "direct", "buffered"])
def test_a_large_tensor_in_column_shards(mount, columns, io_mode):
    point, data = mount(columns, f"io={io_mode}"), MATRIX.tobytes()
    assert read_direct(point / "tensors/w") == data
    assert subprocess.check_output(["cat", point / "tensors/w"]) == data
    assert read_mapped(point / "chunks/w/:") == data
    assert read_mapped(point / "chunks/w/0:", mmap.MAP_PRIVATE) == data
    assert np.array_equal(np.load(point / "npy/w.npy", mmap_mode="r"), MATRIX)


@pytest.mark.parametrize("flags", [0, os.O_DIRECT])
def test_threads_share_a_descriptor(mount, columns, flags):
    data, rng = MATRIX.tobytes(), random.Random(3)
    ranges = [(rng.randrange(len(data)), rng.randrange(3 * MIB)) for _ in range(40)]
    ranges += [(at, MIB) for at in range(0, len(data) + MIB, MIB)]
    with opened(mount(columns) / "tensors/w", flags) as fd, ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda r: os.pread(fd, r[1], r[0]) == data[r[0] :][: r[1]], ranges))


def test_boxes_by_name(mount, columns):
    folder = mount(columns) / "chunks/w"
    assert (folder / "1of4,:5").read_bytes() == MATRIX[751:1502, :5].tobytes()
    assert (folder / "3000:").read_bytes() == MATRIX[3000:].tobytes()
    assert (folder / "5:5").read_bytes() == b""
    for name in ["0:3002", "2:1", "4of4", ":,:,:", "x", "-1:", "0:99999999999999999999"]:
        with pytest.raises(FileNotFoundError):
            (folder / name).stat()
    assert len(names(folder)) == 7


def test_boxes_named_without_end_are_forgotten(mount, columns):
    point, numbers, limit, counts = mount(columns), itertools.count(), 65_536, [0]

    def name_boxes(count):
        for number in itertools.islice(numbers, count):
            os.stat(f"{number // 1000 % 99}:99,:{number % 1000}", dir_fd=folder)

    def forgotten():
        counts.append(status(point)["nodes"])
        # The kernel may drop names by itself, and so keep the count under the daemon's limit.
        if 1000 <= counts[-1] == counts[-2] <= limit + 100:
            name_boxes(limit + 500 - counts[-1])
        return counts[-1] < 1000

    with opened(point / "chunks/w") as folder, opened(point / "chunks/w/7:8") as kept:
        name_boxes(limit + 500)
        wait_until(forgotten, 120)
        assert os.read(kept, MIB) == MATRIX[7].tobytes()
    assert (point / "chunks/w/7:8").read_bytes() == MATRIX[7].tobytes()


def test_listing_reads_no_tensor_data(mount, columns):
    point = mount(columns)
    subprocess.run(["ls", "-lR", point], check=True, stdout=subprocess.DEVNULL)
    assert names(point) == VIEWS
    assert status(point)["delivered_bytes"] < MIB


def test_stats_file(mount, tmp_path):
    values = np.array([1, 3, np.nan, 0], np.float32)
    text = (mount(save(tmp_path / "a.safetensors", x=values)) / "stats/x").read_text()
    figures = dict(line.split(None, 1) for line in text.splitlines())
    assert [figures[key] for key in ("max", "nan", "zero")] == ["3", "1", "1"]


def test_a_stats_file_has_its_size_once_it_is_open(mount, tmp_path):
    point = mount(save(tmp_path / "a.safetensors", x=filled(3)))
    file = point / "stats/x"
    assert file.stat().st_size == 0
    with opened(file) as fd, open(tmp_path / "sent", "wb") as copy:
        os.sendfile(copy.fileno(), fd, 0, MIB)
        size = os.fstat(fd).st_size
    text = (tmp_path / "sent").read_bytes()
    assert b"max    3\n" in text
    assert names(point / "stats") == {"x"}
    run("evict", point)
    assert size == file.stat().st_size == len(text)
    assert file.read_bytes() == read_direct(file) == read_mapped(file) == text


def test_any_tensor_name(mount, tmp_path):
    odd = ["a/b", ".", "..", "", "%2F", "\n\0\x1b[2J", "权重", "x" * 1000, "x" * 1001, "é" * 126]
    odd += ["ERROR", "a.npy", "-rf", " ", "y" * 251, "y" * 252]
    tensors = {name: filled(number, 3) for number, name in enumerate(odd)}
    point = mount(save(tmp_path / "a.safetensors", **tensors))
    files = {name: tensor["file"] for name, tensor in manifest(point)["tensors"].items()}
    assert names(point / "tensors") == names(point / "chunks") == set(files.values())
    assert names(point / "npy") == {f"{file}.npy" for file in files.values()}
    for name, array in tensors.items():
        assert (point / "tensors" / files[name]).read_bytes() == array.tobytes()
        assert (point / "chunks" / files[name] / "1:").read_bytes() == array[1:].tobytes()
        npy = io.BytesIO((point / "npy" / f"{files[name]}.npy").read_bytes())
        assert np.array_equal(np.load(npy), array)


def test_a_long_listing_is_whole_and_the_same_when_cached(mount, tmp_path):
    tensors = {f"layer.{n}.weight": filled(n, n % 5) for n in range(5000)}
    folder = mount(save(tmp_path / "a.safetensors", **tensors)) / "tensors"
    for _ in range(2):
        listed = [(entry.name, entry.stat().st_size) for entry in os.scandir(folder)]
        assert sorted(listed) == sorted((name, a.nbytes) for name, a in tensors.items())
    assert len({entry.inode() for entry in os.scandir(folder)}) == len(tensors)


def test_select_strip_and_cast(mount, tmp_path):
    values = np.arange(6, dtype=np.float32)
    source = save(tmp_path / "a.safetensors", **{"m.a": values, "m.b,c": values, "m.d": values})
    options = ['select="m.[a,x]"', r"select=m.b\,c,strip=m.,dtype=F16,keep=*c"]
    folder = mount(source, *options) / "tensors"
    assert names(folder) == {"a", "b,c"}
    assert (folder / "a").read_bytes() == values.astype(np.float16).tobytes()
    assert (folder / "b,c").read_bytes() == values.tobytes()


def test_what_safetensors_cannot_hold_is_explained_there(mount):
    point = mount(corpus_case("dcp_dtypes")[0])
    assert names(point / "safetensors") == {"ERROR"}
    assert "safetensors" in (point / "safetensors/ERROR").read_text()


def test_it_is_read_only(mount, columns):
    point = mount(columns)
    for change in [(point / "new").touch, (point / "summary").unlink, (point / "d").mkdir]:
        with pytest.raises(OSError) as refusal:
            change()
        assert refusal.value.errno == errno.EROFS


MAPPER = """
import mmap, sys, zlib
with open(sys.argv[1], "rb") as f, mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ) as mapping:
    print(zlib.crc32(mapping), flush=True)
    sys.stdin.read()
"""


def test_many_mappings_keep_one_copy(mount, columns):
    point = mount(columns)
    run("evict", columns)
    path = point / "tensors/w"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    mappers = [subprocess.Popen([sys.executable, "-c", MAPPER, path], **pipes) for _ in range(4)]
    sums = {mapper.stdout.readline() for mapper in mappers}
    shares = 0
    for mapper in mappers:
        mapping = Path(f"/proc/{mapper.pid}/smaps").read_text().partition(str(path))[2]
        shares += int(mapping.partition("Pss:")[2].split()[0]) << 10
    for mapper in mappers:
        mapper.communicate()
    assert len(sums) == 1
    assert shares < 1.01 * MATRIX.nbytes
    assert status(point)["cached"] == 0
    assert status(columns)["checkpoints"][0]["cached"] < MATRIX.nbytes / 2
