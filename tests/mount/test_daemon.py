"""Mounting, unmounting, signals, and the helper for mount(8)."""

import contextlib
import errno
import os
import resource
import shutil
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest
from faults.inject import faulty
from mount.kit import (
    MIB,
    children,
    filled,
    foreground,
    heed_signals,
    in_namespace,
    needs_root,
    noise,
    opened,
    read_direct,
    save,
    save_columns,
    status,
    table_entry,
)
from support import CKPTFS, refusal, run, wait_until


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "a model, \\ saved/model.safetensors", w=filled(1)).parent


def works(point):
    return (point / "tensors/w").read_bytes() == filled(1).tobytes()


def test_mount_returns_once_it_works_and_keeps_nothing_of_its_caller(source, point):
    reader, writer = os.pipe()
    options = "rw,suid,dev,defaults,nofail,_netdev,relatime,x-systemd.automount,keep_gpu"
    options += ",dirsync,nolazytime,nousers,nosymfollow,silent,uhelper=udisks2,noexec,exec"
    arguments = [source.name, f"{point.name}/", "-o", options, "--threads", "2"]
    run("mount", *arguments, cwd=point.parent, pass_fds=[writer])
    os.close(writer)
    assert works(point)
    assert os.read(reader, 1) == b""
    os.close(reader)
    shown, kind, flags = table_entry(point)
    assert (shown, kind) == (str(source), "fuse.ckptfs")
    assert flags >= {"ro", "nosuid", "nodev", f"max_read={4 * MIB}"}
    assert "noexec" not in flags
    assert "already" in refusal("mount", source, point)
    with opened(point / "summary"):
        refusal("umount", point)
    run("umount", f"{point}/")
    assert table_entry(point) is None
    assert "not a ckptfs mount" in refusal("umount", point)


@pytest.mark.parametrize("closed", ["<&-", "<&- >&-", ">&- 2>&-", "<&- >&- 2>&-"])
def test_mount_needs_no_standard_streams(source, point, closed):
    command = ["sh", "-c", f'"$@" {closed}', "sh", CKPTFS, "mount", source, point]
    subprocess.run(command, timeout=60, check=True)
    assert works(point)
    run("umount", point)


def test_refusals_leave_no_mount(source, point, tmp_path):
    (tmp_path / "notes").write_text("no checkpoint")
    (tmp_path / "cut.safetensors").write_bytes((source / "model.safetensors").read_bytes()[:-1])
    for words, *arguments in [
        ("absent: No such file", tmp_path / "absent", point),
        ("absent: No such file", source, tmp_path / "absent"),
        ("is not a folder", source, tmp_path / "notes"),
        ("neither a checkpoint nor", tmp_path / "notes", point),
        ("cut.safetensors", tmp_path / "cut.safetensors", point),
        ("matches nothing", source, point, "--select", "nothing"),
        ("unknown mount option 'cach'", source, point, "-o", "cach=1G"),
        ("cache: needs a value", source, point, "-o", "cache"),
        ("keep_gpu: takes no value", source, point, "-o", "keep_gpu=0"),
        ("unmount it first", source, point, "-s", "-o", "ro,remount"),
        ("quote", source, point, "-o", 'select="w'),
        ("run_as", source, point, "-o", "run_as=no-such-user"),
    ]:
        assert words in refusal("mount", *arguments)
        assert table_entry(point) is None


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_unmounts_even_with_files_open(source, point, number):
    with foreground(source, point, preexec_fn=heed_signals) as daemon:
        fd = os.open(point / "tensors/w", os.O_RDONLY)
        daemon.send_signal(number)
        assert daemon.wait(30) == 0
        assert table_entry(point) is None
        with contextlib.suppress(OSError):
            os.close(fd)


@needs_root
def test_sigterm_ends_a_running_call(tmp_path, point):
    file = save(tmp_path / "large.safetensors", w=noise(1, 16 * MIB))
    delays = faulty(delay_us=20_000, no_uring=1, path=file.name)
    options = "-othreads=1,queue_depth=1,block_size=64K,io=direct"
    with foreground(file, point, options, env=delays) as daemon:
        caller = subprocess.Popen([CKPTFS, "warm", point], stderr=subprocess.PIPE)
        wait_until(lambda: status(point)["running_loads"])
        daemon.terminate()
        assert daemon.wait(60) == 0
        assert b"shutting down" in caller.communicate()[1]


@pytest.mark.parametrize("cure", ["umount", "mount"])
def test_a_dead_mount_is_cleared(source, point, cure):
    with foreground(source, point) as daemon:
        fd = os.open(point / "tensors/w", os.O_RDONLY)
        daemon.kill()
        daemon.wait()
    with pytest.raises(OSError) as failure:
        os.read(fd, 1)
    assert failure.value.errno == errno.ENOTCONN
    if cure == "mount":
        run("mount", source, point)
        assert works(point)
    run("umount", f"{point}/")
    assert table_entry(point) is None
    with contextlib.suppress(OSError):
        os.close(fd)


@pytest.mark.parametrize("options", [[], ["-oauto_unmount"]])
def test_a_daemon_that_outlives_its_mount_spares_the_next(source, point, options):
    with foreground(source, point, *options) as old:
        fd = os.open(point / "tensors/w", os.O_RDONLY)
        subprocess.run(["umount", "-l", point], check=True)
        with foreground(source, point):
            old.terminate()
            assert old.wait(30) == 0
            assert works(point)
        os.close(fd)


def test_auto_unmount(source, point):
    with foreground(source, point, "-oauto_unmount") as daemon:
        assert works(point)
        daemon.kill()
        wait_until(lambda: table_entry(point) is None)


def test_a_daemon_unmounts_though_its_keeper_was_killed(source, point):
    with foreground(source, point, "-oauto_unmount") as daemon:
        (keeper,) = children(daemon.pid)
        os.kill(keeper, signal.SIGKILL)
        daemon.terminate()
        assert daemon.wait(30) == 0
        assert table_entry(point) is None


@needs_root
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_run_as_gives_up_root_and_still_unmounts(public, point, number):
    with foreground(public, point, "-orun_as=4001:4002") as daemon:
        lines = Path(f"/proc/{daemon.pid}/status").read_text().splitlines()
        fields = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
        assert (fields["Uid"], fields["Gid"], fields["Groups"]) == (["4001"] * 4, ["4002"] * 4, [])
        assert int(fields["CapPrm"][0], 16) == 0
        daemon.send_signal(number)
        assert daemon.wait(30) == (0 if number == signal.SIGTERM else -number)
        wait_until(lambda: table_entry(point) is None)


def limit(kind, amount):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (amount, amount))}


@pytest.mark.parametrize("hardship", ["no io_uring", "no O_DIRECT", "memlock", "descriptors"])
def test_a_restricted_daemon(mount, tmp_path, hardship):
    matrix = noise(1, 1000, 4000)
    popen = {
        "no io_uring": {"env": faulty(no_uring=1)},
        "no O_DIRECT": {"env": faulty(no_direct="open")},
        "memlock": limit(resource.RLIMIT_MEMLOCK, 0),
        "descriptors": limit(resource.RLIMIT_NOFILE, 64),
    }[hardship]
    source = save_columns(tmp_path / "source", "w", matrix, 200)
    run("evict", source)
    point = mount(source, **popen)
    assert (point / "tensors/w").read_bytes() == matrix.tobytes()
    assert read_direct(point / "tensors/w") == matrix.tobytes()


@needs_root
def test_auto_unmount_spares_the_filesystem_below(source, point):
    script = """mount -t tmpfs none "$3"; touch "$3/below"
        "$1" mount -f "$2" "$3" -o auto_unmount &
        until test -e "$3/summary"; do kill -0 $!; sleep 0.05; done
        exec 3<"$3/summary"; kill $!; wait $!; ls "$3"
    """
    assert in_namespace(script, CKPTFS, source, point) == "below\n"


@needs_root
@pytest.mark.parametrize("options", ["ro", "auto_unmount"])
def test_an_aborted_mount_is_removed_and_reported(source, point, options):
    script = """mount -t fusectl none /sys/fs/fuse/connections || :
        "$1" mount -f "$2" "$3" -o "$4" 2>&1 &
        until test -e "$3/summary"; do kill -0 $!; sleep 0.05; done
        echo 1 >"/sys/fs/fuse/connections/$(stat -c %Ld "$3")/abort"
        wait $! || echo "status $?"; ls "$3"
    """
    assert in_namespace(script, CKPTFS, source, point, options).endswith(
        "the kernel aborted the mount\nstatus 2\n"
    )


AS_A_USER = """cd "$1"
    mount -t tmpfs none dev; mknod -m 666 dev/fuse c 10 229; mount --bind dev/fuse /dev/fuse
    user() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
    gone() { while grep -q " $PWD/p " /proc/self/mounts; do sleep 0.05; done; }
    start() {
        setpriv --reuid 65534 --regid 65534 --clear-groups ./ckptfs mount -f "$@" p &
        until user test -e p/summary; do kill -0 $!; sleep 0.05; done
    }
    user ./ckptfs mount "$2" p -o noexec; user cmp p/tensors/w expected; user ./ckptfs warm p >&2
    findmnt -no SOURCE -M "$PWD/p"; test ! -e p/summary; user ./ckptfs umount p; gone
    start "$2"; kill $!; wait $!; gone
    start "$2"; kill -9 $!; wait $! || :; user ./ckptfs mount "$2" p; user ./ckptfs umount p; gone
    start "$2" -o auto_unmount; kill -9 $!; gone
"""


@needs_root
def test_a_user_mounts_through_fusermount(public):
    """/dev/fuse is open to the user in this namespace only."""
    source = save(public / "a,suid \\054/model.safetensors", w=filled(1))
    (public / "expected").write_bytes(filled(1).tobytes())
    shutil.copy(CKPTFS, public)
    for name in ("dev", "p"):
        (public / name).mkdir()
    for path in public.rglob("*"):
        os.chown(path, 65534, 65534)
    assert in_namespace(AS_A_USER, public, source.parent) == f"{source.parent}\n"


def test_the_helpers_flags_and_exit_codes(helper, source, point):
    def code(*arguments):
        return subprocess.run([helper, *arguments], capture_output=True, check=False).returncode

    assert code(source) == code(source, point, "-x") == code(source, point, "more") == 1
    assert code(source, point, "-o", "bogus") == code(source, point, "-f", "-o", "cache=x") == 1
    assert code(source / "absent", point) == 32
    assert code(source / "absent", point, "-o", "ro,nofail") == 0
    assert code(source, point / "absent", "-o", "ro,nofail") == 32
    assert code(source, point, "-fv", "-o", "rw") == 0
    assert table_entry(point) is None
    assert code(source, point, "-sn", "-o", "bogus,noexec", "-t", "ckptfs") == 0
    assert works(point) and "noexec" in table_entry(point)[2]
    run("umount", point)


@needs_root
def test_mount_with_an_fstab_line(helper, tmp_path):
    source = save(tmp_path / "m/model.safetensors", w=filled(1), v=filled(2)).parent
    (tmp_path / "p").mkdir()
    options = "defaults,nofail,_netdev,x-systemd.idle-timeout=1h,select=w,allow_other"
    (tmp_path / "fstab").write_text(f"{source} {tmp_path}/p ckptfs {options} 0 0\n")
    script = """cd "$1"; mount --bind sbin /sbin/
        mount -a -T fstab; mount -a -T fstab; ls p/tensors; umount p
        mount -t ckptfs m p; ls p/tensors; umount p; ls p"""
    assert in_namespace(script, tmp_path).split() == ["w", "v", "w"]


@needs_root
@pytest.mark.parametrize("namespace", ["/proc/{}/ns/mnt", "{}"])
def test_the_helper_mounts_in_another_namespace(helper, source, point, namespace):
    script = '"$1" "$2" "$3" -N "$4"; ls "$3"'
    assert in_namespace(script, helper, source, point, namespace.format(os.getpid())) == ""
    assert works(point)
    run("umount", point)


@needs_root
def test_the_daemon_logs_to_syslog(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    for name in ("dev", "p"):
        (folder / name).mkdir()
    file = save(folder / "model.safetensors", w=noise(1, MIB))
    run("pack", file, folder / "model.pack")
    with open(folder / "model.pack", "r+b") as pack:
        pack.seek(2 * MIB)
        pack.write(struct.pack("Q", 1))
    script = """cd "$1"
        for name in fuse null; do touch dev/$name; mount --bind /dev/$name dev/$name; done
        mount --rbind dev /dev
        "$2" mount model.pack p; ! cat p/tensors/w >/dev/null; "$2" umount p"""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log:
        log.bind(str(folder / "dev/log"))
        log.settimeout(10)
        in_namespace(script, folder, CKPTFS)
        started, failed = log.recv(2000), log.recv(2000)
    assert started.startswith(b"<30>") and b"serving" in started
    assert failed.startswith(b"<27>") and b"model.pack" in failed and b"checksum" in failed


@needs_root
def test_a_devices_memory_is_not_counted_for_the_cache(tmp_path):
    """As a GH200 shows itself: 16 GiB for the processors, and 96 on the GPU."""
    nodes, gib = tmp_path / "node", 1 << 20
    for number, cpus, size in (0, "0-71", 16), (1, "", 96):
        (node := nodes / f"node{number}").mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpus}\n")
        sizes = {"MemTotal": size, "MemFree": size - 6, "Active(file)": 4, "Inactive(file)": 2}
        lines = (f"Node {number} {key}: {n * gib:9} kB\n" for key, n in sizes.items())
        (node / "meminfo").write_text("".join(lines))
    (tmp_path / "meminfo").write_text(f"MemAvailable: {97 * gib} kB\n")
    script = """
        mount --bind node /sys/devices/system/node
        mount --bind meminfo /proc/meminfo
        mkdir point
        "$1" mount "$2" point
        "$1" status --json point
        "$1" umount point"""
    source = save(tmp_path / "model.safetensors", w=filled(1))
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", CKPTFS, source]
    shown = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert f'"cache_limit": {(1 << 30) // 4},' in shown
