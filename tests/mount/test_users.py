"""With allow_other, nobody reads through the mount what they could not read from the source."""

import contextlib
import errno
import os
import pickle
import random
import resource
import struct

import pytest
from mount.kit import (
    ADD,
    CAN_UPLOAD,
    EVICT,
    INDEX,
    RUN,
    WARM,
    add_empty_requests,
    features,
    filled,
    ioctl,
    opened,
    save,
    save_indexed,
    status,
)
from support import mounted, refusal, run, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]

ALICE, BOB, CAROL, DAEMON, TEAM = 4001, 4002, 4003, 4004, 4100
GROUPS = {ALICE: [TEAM], BOB: [TEAM], CAROL: []}
SHARD = "model-00002-of-00002.safetensors"


def as_user(uid, function):
    """What a function returns, or the errno with which it fails."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            os.setgroups(GROUPS[uid])
            os.setgid(uid)
            os.setuid(uid)
            try:
                result = function()
            except OSError as error:
                result = error.errno
            os.write(writer, pickle.dumps(result))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        result = pickle.load(answer)
    os.waitpid(child, 0)
    return result


def readers(*paths):
    """The users who can read all of the files."""
    return {
        uid for uid in GROUPS if as_user(uid, lambda: all(p.read_bytes() for p in paths)) is True
    }


def viewers(checkpoint):
    """The users who can read the checkpoint, which must be the same by every view."""
    views = [
        "tensors/w",
        "chunks/w/1:",
        "npy/w.npy",
        "stats/w",
        "summary",
        "manifest.json",
        ".data",
    ]
    (users,) = {frozenset(readers(checkpoint / view)) for view in views}
    return users


def own(path, uid, gid, mode=None):
    os.chown(path, uid, gid, follow_symlinks=False)
    if mode is not None:
        path.chmod(mode)
    return path


def model(folder, uid=ALICE, gid=TEAM, mode=0o644):
    for file in save_indexed(folder, w=filled(1), v=filled(2)).iterdir():
        own(file, uid, gid, mode)
    return own(folder, uid, gid, 0o755)


def link(path, target, uid):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    own(path, uid, uid)


@pytest.fixture
def share(public):
    with contextlib.ExitStack() as stack:

        def make(source, options="allow_other"):
            stack.enter_context(mounted(source, public / "mount", options))
            return public / "mount"

        yield make


def test_by_default_only_the_mounting_user_gets_in(public, share):
    point = share(model(public / "a"), "defaults")
    assert (point / "tensors/w").read_bytes() == filled(1).tobytes()
    assert viewers(point) == set()


def test_owners_and_modes_are_mirrored_and_follow_changes(public, share):
    source = model(public / "run/a")
    point = share(public / "run")
    run("warm", point)
    for mode, users in [(0o644, {ALICE, BOB, CAROL}), (0o640, {ALICE, BOB}), (0o600, {ALICE})]:
        (source / SHARD).chmod(mode)
        assert viewers(point / "a") == users
        shown = (point / "a/tensors/w").stat()
        assert (shown.st_uid, shown.st_gid, shown.st_mode & 0o777) == (ALICE, TEAM, mode & 0o444)
    (source / SHARD).chmod(0o604)
    assert viewers(point / "a") == {ALICE, CAROL}


@pytest.mark.parametrize("folder", ["top", "top/run", "top/run/job", "top/run/job/a"])
def test_a_closed_folder_on_the_way_counts_at_once(public, share, folder):
    model(public / "top/run/job/a")
    point = share(public / "top/run")
    assert viewers(point / "job/a") == {ALICE, BOB, CAROL}
    own(public / folder, ALICE, TEAM, 0o754)
    assert viewers(point / "job/a") == {ALICE, BOB}
    own(public / folder, ALICE, TEAM, 0o700)
    assert viewers(point / "job/a") == {ALICE}


def test_a_link_is_followed_only_to_what_its_owner_owns(public, share):
    theirs = model(public / "theirs", BOB)
    single = own(save(public / "single.safetensors", w=filled(1)), BOB, TEAM, 0o644)
    for uid in (ALICE, BOB):
        link(public / f"run/folder{uid}", theirs, uid)
        link(public / f"run/file{uid}", single, uid)
        link(public / f"run/member{uid}/model.safetensors", single, uid)
    point = share(public / "run")
    assert set(os.listdir(point)) == {"folder4002", "file4002", "member4001", "member4002"}
    assert "same owner" in (point / "member4001/ERROR").read_text()
    for name in ("folder", "file", "member"):
        assert viewers(point / f"{name}{ALICE}") == set()
        assert viewers(point / f"{name}{BOB}") == {ALICE, BOB, CAROL}


def test_a_link_does_not_open_a_closed_folder(public, share):
    link(public / "run/folder", model(public / "home/a"), ALICE)
    file = own(save(public / "home/blob", w=filled(1)), ALICE, TEAM, 0o644)
    link(public / "run/file", file, ALICE)
    link(public / "run/member/model.safetensors", file, ALICE)
    point = share(public / "run")
    for mode, users in [(0o755, {ALICE, BOB, CAROL}), (0o700, {ALICE})]:
        own(public / "home", ALICE, ALICE, mode)
        for name in ("folder", "file", "member"):
            assert viewers(point / name) == users


def test_a_delta_opens_nothing_of_its_base(public, share):
    base, delta = model(public / "home/a"), public / "run/delta"
    delta.parent.mkdir()
    run("pack", base, delta, "--base", base)
    own(delta, BOB, TEAM, 0o644)
    point = share(public / "run")
    assert viewers(point / "delta") == {ALICE, BOB, CAROL}
    (base / SHARD).chmod(0o640)
    assert viewers(point / "delta") == {ALICE, BOB}
    own(public / "home", ALICE, ALICE, 0o700)
    assert BOB not in viewers(point / "delta")
    # Nor does it tell what a closed folder lacks.
    base.rename(public / "home/b")
    wait_until((point / "delta/ERROR").exists)
    assert "its base is missing" in (point / "delta/ERROR").read_text()
    assert not readers(point / "delta/ERROR") & {BOB, CAROL}


def set_acl(path, group, other, users=(), groups=(), mask=5):
    """Entries are a tag, rights and an id, in the kernel's order."""
    entries = [(1, 7, 0), *((2, rights, uid) for uid, rights in users), (4, group, 0)]
    entries += [*((8, rights, gid) for gid, rights in groups), (16, mask, 0), (32, other, 0)]
    packed = b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", struct.pack("<I", 2) + packed)


@pytest.mark.parametrize("target", ["a", f"a/{SHARD}"])
def test_what_an_acl_denies_stays_denied(public, share, target):
    source = model(public / "run/a")
    point = share(public / "run")
    for acl, users in [
        ({"group": 5, "other": 5, "users": [(4999, 5)]}, {ALICE, BOB, CAROL}),
        ({"group": 5, "other": 5, "groups": [(CAROL, 0)]}, {ALICE, BOB}),
        ({"group": 5, "other": 5, "users": [(BOB, 0)]}, {ALICE}),
        ({"group": 0, "other": 0, "users": [(4999, 5)]}, {ALICE}),  # the mode reads 0750
    ]:
        set_acl(public / "run" / target, **acl)
        assert viewers(point / "a") == users <= readers(*source.iterdir())


def test_random_owners_and_modes_never_admit_more_than_the_source(public, share):
    source = model(public / "top/middle/a")
    point, rng, admitted = share(source), random.Random(1), 0
    files = sorted(source.iterdir())
    for _ in range(60):
        for path in [public / "top", public / "top/middle", source, *files]:
            mode = sum(5 << shift for shift in (0, 3, 6) if rng.random() < 0.85)
            own(path, rng.choice([0, *GROUPS]), rng.choice([TEAM, *GROUPS]), mode)
        allowed = readers(*files)
        assert readers(point / "tensors/w") <= allowed
        # A new right shows after a second, or as soon as someone who gets in opens the file.
        (point / "tensors/w").read_bytes()
        users = readers(point / "tensors/w")
        assert users <= allowed
        admitted += len(users)
    assert admitted > 10


def test_a_private_asset_is_left_out(public, share):
    source = model(public / "a")
    (source / "tokenizer.json").write_text("token = 1")
    point = share(source)
    for mode, is_shown in [(0o644, True), (0o600, False)]:
        own(source / "tokenizer.json", ALICE, TEAM, mode)
        assert as_user(BOB, lambda: b"token" in (point / ".data").read_bytes()) is is_shown
        assert readers(point / "safetensors/tokenizer.json") == (set(GROUPS) if is_shown else set())
        assert viewers(point) == {ALICE, BOB, CAROL}


def test_an_error_is_as_private_as_the_files_that_it_quotes(public, share):
    source = model(public / "run/a", mode=0o640)
    (source / INDEX).write_text('{"weight_map": {"secret": "absent.safetensors"}}')
    assert readers(share(public / "run") / "a/ERROR") == {ALICE, BOB}


def call(path, command):
    def function():
        with opened(path) as fd:
            return ioctl(fd, command)[0], bool(features(fd) & CAN_UPLOAD)

    return function


def test_only_the_owner_warms_and_evicts(public, share):
    point = share(model(public / "a"))
    run("warm", point)
    for uid in (ALICE, BOB):
        assert as_user(uid, call(point, WARM))[0] == errno.EPERM
        assert as_user(uid, call(point, EVICT))[0] == errno.EPERM
    assert status(point)["held"] > 0


def test_a_root_daemon_uploads_for_nobody_else(public, share):
    point = share(model(public / "a"))
    assert call(point, ADD)() == call(point, RUN)() == (0, True)
    for uid in (ALICE, BOB):
        assert as_user(uid, call(point, ADD)) == (errno.ENODEV, False)
        assert as_user(uid, call(point, RUN)) == (errno.ENODEV, False)


def test_run_as_uploads_only_for_those_who_may_read(public, share):
    model(public / "run/open")
    model(public / "run/closed", ALICE, DAEMON, 0o640)
    own(model(public / "run/unsearchable"), ALICE, DAEMON, 0o754)
    model(public / "run/hidden", mode=0o600)
    assert "Permission denied" in refusal(
        "mount", public / "run/hidden", public / "run/open", f"-orun_as={DAEMON}:{DAEMON}"
    )
    point = share(public / "run", f"allow_other,run_as={DAEMON}:{DAEMON}")
    assert as_user(BOB, call(point / "open", ADD)) == (0, True)
    for name in ("closed", "unsearchable"):
        assert as_user(ALICE, call(point / name, ADD)) == (0, True)
        assert as_user(BOB, call(point / name, ADD)) == (errno.ENODEV, False)
    assert "Permission denied" in (point / "hidden/ERROR").read_text()


def test_one_user_can_hold_only_so_much(public, share):
    point = share(model(public / "a"), f"allow_other,run_as={DAEMON}:{DAEMON}")

    def hoard_files():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
        return [os.open(point / "summary", os.O_RDONLY) for _ in range(5000)]

    def hoard_requests():
        with opened(point) as one, opened(point) as other:
            for batches in range(20_000):
                if code := add_empty_requests(one, 30) or add_empty_requests(other, 30):
                    return code, batches
        return None

    assert as_user(ALICE, hoard_files) == errno.EDQUOT
    assert as_user(BOB, hoard_requests) == (errno.EDQUOT, (1 << 20) // 60)
    # The kernel tells the daemon of a close only after the fact.
    wait_until(lambda: status(point)["open_handles"] == 1)
    assert status(point)["queued_requests"] == 0
    assert viewers(point) == {ALICE, BOB, CAROL}
