"""Seeded loads, cancellations, reads and evictions at once on a tiny pool; for ThreadSanitizer."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from faults.inject import faulty
from gpu.harness import (
    ALLOCATORS,
    BALLAST,
    REAL,
    Client,
    Load,
    Refused,
    environment,
    random_pieces,
    status,
)
from support import run

ROUNDS = int(os.environ.get("CKPTFS_STRESS_ROUNDS", 3 if REAL else 6))
DEVICES = 1 if REAL else 2


def loader(seed, model, paths):
    chance = random.Random(seed)
    with Client(environment(devices=DEVICES, delay_us=200)) as client:
        for _ in range(ROUNDS):
            path = chance.choice(paths)
            client.open(path, threads=3)
            loads = [Load(client, number=number) for number in range(3)]
            for load in loads * 2:
                where = dict(allocator=chance.choice(ALLOCATORS), device=chance.randrange(DEVICES))
                load.place(random_pieces(chance, model, 2), **where)
            if path.name == "large":
                loads[1].place([BALLAST])
            for load in loads:
                if chance.random() < 0.5:
                    client("expect_more", load.number)
                load.start()
            loads[0].cancel()
            for load in loads:
                try:
                    assert not load.wait().fallback
                except Refused as refusal:
                    assert load is loads[0] and refusal.errno == errno.ECANCELED, refusal
                    load.run()
                load.check()
            client.reset()


def reader(seed, model, folders):
    chance = random.Random(seed)
    for _ in range(3 * ROUNDS):
        folder, name = chance.choice(folders), chance.choice(list(model.arrays))
        assert (folder / "tensors" / name).read_bytes() == model.arrays[name].tobytes()
        if chance.random() < 0.3:
            run("evict", folder)


@pytest.mark.parametrize("slow_storage", [False, True])
def test_stress(store, model, large, packs, serve, slow_storage):
    """Slow storage brings spare threads to the gate."""
    env = environment(devices=DEVICES, delay_us=200)
    if slow_storage:
        env = faulty(env, delay_us=2000, no_uring=1, path=store)
    _, folder = serve("io=direct", "cache=12M", "threads=3", of=large, env=env)
    folders = [folder, folder.with_name(packs["compressed"].name)]
    with ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(loader, seed, model, [*folders, model.path]) for seed in range(3)]
        jobs += [pool.submit(reader, seed, model, folders) for seed in range(2)]
        for job in jobs:
            job.result()
    assert status(folder)["running_loads"] == 0
