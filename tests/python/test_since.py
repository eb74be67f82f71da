"""save(base=) and load_into(since=): the result is that of a plain load, from far fewer bytes."""

import json
import pickle
import shutil

import ckptfs
import numpy as np
import pytest
from pack import spec_reader
from pack.helpers import flip
from pack.steps import stepped
from support import ROOT
from support import run as ckptfs_command

UPDATED = "updated in place"


def arrays(seed, **shapes):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype("f2") for name, shape in shapes.items()}


def step_of(state, seed):
    random = np.random.default_rng(seed)
    return {
        k: stepped(random, it.view(f"u{it.itemsize}")).view(it.dtype) for k, it in state.items()
    }


def bits(state):
    return {name: it.tobytes() for name, it in state.items()}


def read(result):
    return result.report.disk_bytes + result.report.page_cache_bytes


def save_chain(folder, states):
    for n, state in enumerate(states):
        ckptfs.save(state, folder / f"{n}", base=folder / f"{n - 1}" if n else None)
    return states


@pytest.fixture
def states(tmp_path):
    made = [arrays(0, a=(500, 600), b=(300, 700))]
    for n in range(3):
        made.append(step_of(made[-1], n))
    return save_chain(tmp_path, made)


def like(state):
    return {name: np.zeros_like(it) for name, it in state.items()}


@pytest.mark.parametrize("seed", range(20))
def test_random_runs(tmp_path, seed):
    """Tensors come, go, change shape, and are tied and untied. The follower skips and goes back."""
    random, states = (
        np.random.default_rng(seed),
        [arrays(seed, **dict.fromkeys("abcd", (200, 300)))],
    )
    states[0]["e"] = random.integers(9, size=(70, 300)).astype(
        random.choice(["u1", "i8", "c8", "f4"])
    )
    for n in range(8):
        state, (one, other) = step_of(states[-1], n), random.choice([*"abcd"], 2, replace=False)
        state |= {k: state[j] for k in state for j in state if states[-1][k] is states[-1][j]}
        if (kind := random.integers(8)) == 0:
            state.pop(one, None)
        elif kind == 1:
            state |= arrays(n, **{one: (random.choice([200, 300]), 300)})
        elif kind == 2 and other in state:
            state[one] = state[other]
        elif kind == 3 and one in state:
            state[one] = step_of(state, 99)[one]
        states.append(dict(sorted(state.items())))
    save_chain(tmp_path, states)
    held, done, at = {}, None, 0
    while at < len(states):
        for name, it in states[at].items():
            held.setdefault((name, it.shape), np.zeros(it.shape, it.dtype, random.choice([*"CF"])))
        target = {name: held[name, it.shape] for name, it in states[at].items()}
        done = ckptfs.load_into(target, tmp_path / f"{at}", since=done)
        assert bits(target) == bits(states[at])
        at = max(at + random.choice([1, 1, 1, 2, 3, 0, -1]), 0)
    assert {k: it[2] for k, it in spec_reader.read(tmp_path / "8")[0].items()} == bits(states[8])


def test_only_the_deltas_in_between_are_needed(tmp_path, states):
    done = ckptfs.load_into(target := like(states[0]), tmp_path / "1")
    (tmp_path / "0").unlink()
    (tmp_path / "1").unlink()
    done = ckptfs.load_into(target, tmp_path / "3", since=done)
    assert (bits(target), done.report.way) == (bits(states[3]), UPDATED)
    assert 0 < read(done) < 0.05 * done.report.bytes
    target["a"][7, 7] += 1
    before = bits(target)
    with pytest.raises(OSError, match="2: its base is missing"):
        ckptfs.load_into(target, tmp_path / "3", since=done)
    assert bits(target) == before


def test_a_base_that_was_replaced_gives_no_other_numbers(tmp_path, states):
    (tmp_path / "0").unlink()
    ckptfs.save(other := step_of(states[0], 9), tmp_path / "0")
    done = ckptfs.load_into(target := like(other), tmp_path / "0")
    with pytest.raises(OSError, match="is not the one that it was written on"):
        ckptfs.load_into(target, tmp_path / "1", since=done)
    assert bits(target) == bits(other)


def test_overlapping_destinations_end_as_in_a_plain_load(tmp_path, states):
    def overlapping():
        memory = np.zeros(400_000, "f2")
        return memory, {
            "a": memory[:300_000].reshape(500, 600),
            "b": memory[-210_000:].reshape(300, 700),
        }

    (ours, target), (plain, fresh), done = overlapping(), overlapping(), None
    for n in range(3):
        done = ckptfs.load_into(target, tmp_path / f"{n}", since=done)
        ckptfs.load_into(fresh, tmp_path / f"{n}")
        assert ours.tobytes() == plain.tobytes()
    for offset, _ in (
        spec_reader.Pack(tmp_path / "3").frames[1],
        spec_reader.Pack(tmp_path / "3").frames[-2],
    ):
        flip(tmp_path / "3", offset + 20)
        with pytest.raises(OSError, match="does not match its checksum"):
            ckptfs.load_into(target, tmp_path / "3", since=done)
        assert ours.tobytes() == plain.tobytes()
        flip(tmp_path / "3", offset + 20)


def test_the_report_tells_of_an_update_beside_a_larger_load(tmp_path, states):
    class Schedule:  # it parts the load in two
        def state_dict(self):
            return {"at": 0}

        def load_state_dict(self, state):
            pass

    def job(state):
        return {"a": state["a"], "schedule": Schedule(), "b": state["b"]}

    (run := tmp_path / "run").mkdir()
    save_chain(run, [job(it) for it in states[:2]])
    done = ckptfs.load_into(job(target := like(states[0])), run / "0")
    target["a"][0] += 1
    done = ckptfs.load_into(job(target), run / "1", since=done)
    assert bits(target) == bits(states[1])
    assert UPDATED in done.report.way


def test_a_renamed_tensor_is_not_taken_for_the_one_that_lay_there(tmp_path):
    first = arrays(0, **{"x.w": (300, 300), "y.w": (300, 300)})
    states = save_chain(tmp_path, [first, step_of(first, 0)])
    target = {"w": np.zeros((300, 300), "f2")}
    done = ckptfs.load_into(target, tmp_path / "0", select="x.*", strip="x.")
    ckptfs.load_into(target, tmp_path / "1", select="y.*", strip="y.", since=done)
    assert target["w"].tobytes() == states[1]["y.w"].tobytes()


@pytest.mark.parametrize("case", ["titan05-qwen3-moe", "megatron021-llama-tp2"])
def test_a_recipes_model_follows_its_trainer(tmp_path, case):
    """Its tensors are cut from the stored ones, with their rows in another order."""
    fixture = ROOT / "tests" / "recipes" / "fixtures" / case
    with ckptfs.open(fixture / "step-1") as step:
        first = {k: it.numpy() for k, it in step.items() if it.dtype == "F32" and it.shape}
    save_chain(tmp_path, [first, step_of(first, 0)])
    recipe = "megatron" if "megatron" in case else "auto"  # the copy lacks Megatron's arguments
    options = {"recipe": recipe, "assets": fixture / "assets"}
    old, new = (ckptfs.load(tmp_path / n, framework="numpy", **options) for n in "01")
    done = ckptfs.load_into(target := like(old), tmp_path / "0", **options)
    done = ckptfs.load_into(target, tmp_path / "1", since=done, **options)
    assert bits(target) == bits(new) != bits(old)
    assert done.report.way == UPDATED


def test_a_result_is_still_a_tuple_that_can_be_sent(tmp_path, states):
    done = ckptfs.load_into(target := like(states[0]), tmp_path / "0")
    *_, report = copy = pickle.loads(pickle.dumps(done))
    assert (len(copy), report) == (4, done.report)
    assert UPDATED not in ckptfs.load_into(target, tmp_path / "1", since=copy).report.way
    assert bits(target) == bits(states[1])
    with pytest.raises(TypeError, match="since: give what load_into"):
        ckptfs.load_into(target, tmp_path / "2", since=tmp_path / "1")


def test_what_save_refuses(tmp_path, states):
    with pytest.raises(FileExistsError, match="is needed as the base of"):
        ckptfs.save(states[0], tmp_path / "2")
    with pytest.raises(FileNotFoundError, match="4: its base: "):
        ckptfs.save(states[0], tmp_path / "4", base=tmp_path / "absent")
    with pytest.raises(ValueError, match="safetensors"):
        ckptfs.save(states[0], tmp_path / "4.safetensors", base=tmp_path / "3")
    assert len([*tmp_path.iterdir()]) == 4


def depths(run):
    """Of each step, the number of deltas in its chain."""
    listed = {
        it.name: json.loads(ckptfs_command("ls", "--json", it).stdout) for it in run.iterdir()
    }
    return {name: len(it.get("chain", [0])) - 1 for name, it in listed.items()}


@pytest.mark.parametrize("staging", [None, "300K", 0])
def test_a_saver_bounds_the_chain_and_keeps_what_is_needed(tmp_path, staging):
    state, done, kept = arrays(0, a=(500, 600), b=(3, 7)), None, []
    state["u"], target = np.arange(70_000).astype("u1"), None
    with ckptfs.Saver(tmp_path, delta=3, keep=2, staging=staging) as saver:
        for n in range(7):
            saver.save({**(state := step_of(state, n)), "note": "x" * (7 - n)}, f"{n}")
            saver.wait()
            done = ckptfs.load_into(target := target or like(state), saver.latest(), since=done)
            assert bits(target) == bits(state)
            assert (UPDATED in done.report.way) == bool(n % 4)
            kept.append("".join(sorted(it.name for it in tmp_path.iterdir())))
    assert kept == ["0", "01", "012", "0123", "01234", "45", "456"]
    assert depths(tmp_path) == {"4": 0, "5": 1, "6": 2}
    assert {k: it[2] for k, it in spec_reader.read(tmp_path / "6")[0].items()} == bits(state)


def test_a_saver_compares_with_its_last_snapshot(tmp_path, states):
    with ckptfs.Saver(run := tmp_path / "run", delta=True) as saver:
        saver.save(states[0], "0")
        saver.wait()
        # Were it read, this frame would not match its checksum.
        (part,) = run.glob("0/part-*")
        flip(part, 5000)
        saver.save(states[1], "1")
    flip(part, 5000)
    assert (bits(ckptfs.load(run / "1", framework="numpy")), depths(run)["1"]) == (
        bits(states[1]),
        1,
    )


def test_a_saver_spares_the_base_of_a_pack_beside_it(tmp_path, states):
    with ckptfs.Saver(run := tmp_path / "run", keep=1) as saver:
        for n in range(3):
            saver.save(states[n], f"{n}")
            saver.wait()
            if n == 0:
                ckptfs.save(states[3], run / "mine.pack", base=run / "0")
    assert depths(run) == {"0": 0, "mine.pack": 1, "2": 0}


def test_a_saver_begins_anew_where_it_cannot_go_on(tmp_path, states):
    with ckptfs.Saver(run := tmp_path / "run", delta=True) as saver:
        for n, name in enumerate("aab"):
            saver.save(states[n], name)
        saver.wait()
        assert depths(run) == {"a": 0, "b": 1}
        saver.save(states[3], "a")
        with pytest.raises(FileExistsError, match="is needed as the base of"):
            saver.wait()
        assert bits(ckptfs.load(run / "b", framework="numpy")) == bits(states[2])
        saver.save(states[0], "c")
        saver.wait()
        shutil.rmtree(run / "c")
        saver.save(states[1], "d")
    assert depths(run) == {"a": 0, "b": 1, "d": 0}


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("hooked", [False, True])
def test_a_model_gives_the_trainers_logits(tmp_path, hooked):
    import torch
    from python.helpers import DEVICE, assert_same

    def new_job(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Embedding(999, 256), torch.nn.Linear(256, 999))
        model[1].weight = model[0].weight
        model.to(DEVICE, torch.bfloat16)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=1e-5)}

    trainer, follower, done = new_job(0), new_job(1), None
    tokens = torch.arange(9, device=DEVICE)
    if hooked:
        follower["model"].register_load_state_dict_post_hook(lambda *_: None)
    for n in range(3):
        trainer["model"](tokens).float().square().mean().backward()
        trainer["optim"].step()
        ckptfs.save(trainer, tmp_path / f"{n}", base=tmp_path / f"{n - 1}" if n else None)
        done = ckptfs.load_into(follower, tmp_path / f"{n}", since=done)
        assert_same(follower["optim"].state_dict(), trainer["optim"].state_dict())
        assert torch.equal(follower["model"](tokens), trainer["model"](tokens))
    trainer["model"][0].weight.data[5, 5] *= 2
    ckptfs.save(trainer, tmp_path / "3", base=tmp_path / "2")
    done = ckptfs.load_into({"model": follower["model"]}, tmp_path / "3", since=done)
    assert done.report.way == UPDATED
    assert torch.equal(follower["model"](tokens), trainer["model"](tokens))


@pytest.mark.torch
@pytest.mark.slow
def test_a_bad_delta_leaves_a_model_whose_hook_parts_the_load(tmp_path):
    import torch
    from python.helpers import DEVICE, assert_same

    def new_model():
        layers = (torch.nn.Linear(512, 512) for _ in range(2))
        return torch.nn.Sequential(*layers).to(DEVICE, torch.bfloat16)

    trainer, follower = new_model(), new_model()
    follower[0].register_load_state_dict_post_hook(lambda *_: None)
    ckptfs.save(trainer, tmp_path / "0")
    done = ckptfs.load_into(follower, tmp_path / "0")
    trainer[0].weight.data[::7, ::9] += 0.01
    trainer[1].weight.data.normal_()
    ckptfs.save(trainer, delta := tmp_path / "1", base=tmp_path / "0")
    before = {name: it.clone() for name, it in follower.state_dict().items()}
    flip(delta, at := delta.stat().st_size * 3 // 4)
    with pytest.raises(OSError, match="checksum"):
        ckptfs.load_into(follower, delta, since=done)
    assert_same({**follower.state_dict()}, before)
    flip(delta, at)
    assert UPDATED in ckptfs.load_into(follower, delta, since=done).report.way
    assert_same(follower.state_dict(), trainer.state_dict())


@pytest.mark.torch
@pytest.mark.slow
def test_an_engines_reload_updates_its_plain_copies(tmp_path, states, monkeypatch):
    import torch
    from ckptfs import _engine
    from python.helpers import DEVICE, raw

    class Model(torch.nn.Module):
        """The second of two ranks, which fuses columns of both tensors, and doubles a copy."""

        fused = torch.zeros(800, 300, dtype=torch.float16, device=DEVICE)
        doubled = torch.zeros(3, 700, dtype=torch.float16, device=DEVICE)

        def load_weights(self, weights):
            a, b = dict(weights).values()
            self.fused[:500].copy_(a[:, 300:])
            self.fused[500:].copy_(b[:, 400:])
            self.doubled.copy_(b[:3])

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, reports = Model(), []
    for n in 0, 1, 3:
        files = [f"{_engine.stand_in(str(tmp_path / str(n)), None, {})}/model.safetensors"]
        with _engine.recording(model) as recorder:
            model.load_weights(_engine.weights(files, {}))
        a, b = states[n].values()
        assert raw(model.fused) == np.concatenate([a[:, 300:], b[:, 400:]]).tobytes()
        assert raw(model.doubled) == b[:3].tobytes()
        model.doubled *= 2
        reports.append(recorder.report)
    assert [UPDATED in it.way for it in reports] == [False, True, True]


@pytest.mark.torch
def test_an_engine_that_skips_every_name_fails(tmp_path, monkeypatch):
    import torch
    from ckptfs import _engine

    class Model(torch.nn.Linear):
        def load_weights(self, weights):
            own = self.state_dict()
            for name, tensor in weights:
                if name in own:
                    own[name].copy_(tensor)

    def load(**options):
        folder = _engine.stand_in(str(tmp_path / "step.pack"), None, options)
        with _engine.recording(model):
            model.load_weights(_engine.weights([f"{folder}/model.safetensors"], {}))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    trained, model = Model(8, 8), Model(8, 8)
    ckptfs.save({"app": trained}, tmp_path / "step.pack")
    for _ in "first", "reloaded":
        with pytest.raises(KeyError, match=r"step\.pack: Model took none.*'weight'.*'app\.weight'"):
            load()
        load(strip="app.")
        assert torch.equal(model.weight, trained.weight) and torch.equal(model.bias, trained.bias)
