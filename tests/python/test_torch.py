"""The calls that take or give PyTorch's tensors, in one process, beside PyTorch's own results."""

import argparse
import collections
import copy
import pathlib
import pickle
import re
import shutil
import sys
import warnings

import ckptfs
import pytest
from python.helpers import DEVICE, assert_same, raw
from support import CASES, corpus_case, run, sha256

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]
FORMATS = ["torch", "dcp", "pack", "packs"]


@pytest.fixture
def torch():
    import torch
    import torch.distributed.checkpoint

    torch.manual_seed(0)
    return torch


def write(torch, form, state, path):
    if form == "torch":
        torch.save(state, path)
    elif form == "dcp":
        torch.distributed.checkpoint.save(state, checkpoint_id=path)
    elif form == "pack":
        ckptfs.save(state, path)
    else:
        torch.distributed.checkpoint.save(state, storage_writer=ckptfs.dcp.Writer(path))
    return path


def trained(torch, steps):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)).to(DEVICE)
    model[2].weight = model[0].weight
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "eps": 1e-5}]
    optimizer = torch.optim.AdamW(groups, lr=0.1 / (steps + 1), betas=(0.8, 0.9 + steps / 100))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for _ in range(steps):
        model(torch.randn(5, 6, device=DEVICE)).square().sum().backward()
        optimizer.step()
        schedule.step()
    return {"model": model, "optim": optimizer, "schedule": schedule, "step": steps}


def plain(job):
    return {key: it.state_dict() if hasattr(it, "state_dict") else it for key, it in job.items()}


@pytest.mark.parametrize("case", CASES)
def test_load_and_stream_the_corpus(torch, case):
    path, expected = corpus_case(case)
    tensors = {k: v for k, v in expected["tensors"].items() if not v["dtype"].startswith("F6")}
    options = {"exclude": [name for name in expected["tensors"] if name not in tensors]}
    state = ckptfs.load(path, DEVICE, **options)
    for got in state, dict(ckptfs.stream(path, DEVICE, prefetch=4096, **options)):
        for name, want in tensors.items():
            assert got[name].device.type == torch.device(DEVICE).type
            assert sha256(raw(got[name])) == want["sha256"], name


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("steps", [0, 1])
def test_resume_training(torch, tmp_path, form, steps):
    want = copy.deepcopy(plain(trained(torch, 3)))
    path = write(torch, form, want, tmp_path / "saved")

    job = trained(torch, steps)
    address = job["model"][0].weight.data_ptr()
    result = ckptfs.load_into(job, path)
    assert_same(plain(job), want)
    assert job["model"][2].weight.data_ptr() == address
    assert not result.unexpected_keys

    state = plain(trained(torch, steps))
    ckptfs.load_into(state, path)
    assert_same(state, want)


@pytest.mark.parametrize("form", FORMATS)
def test_reader_takes_every_format(torch, tmp_path, form):
    want = plain(trained(torch, 3))
    job = trained(torch, 1)
    reader = ckptfs.dcp.Reader(write(torch, form, want, tmp_path / "saved"))
    torch.distributed.checkpoint.load(
        job["model"].state_dict(prefix="model."), storage_reader=reader
    )
    assert_same(job["model"].state_dict(), want["model"])

    # PyTorch's planner turns integer keys into text wherever it sets a value, so compare with it.
    ours, theirs = plain(trained(torch, 1)), plain(trained(torch, 1))
    torch.distributed.checkpoint.load(ours, storage_reader=reader)
    torch.distributed.checkpoint.load(
        theirs, checkpoint_id=write(torch, "dcp", want, tmp_path / "dcp")
    )
    assert_same(ours, theirs)


def test_reader_converts_and_serves_a_planner_with_one_buffer(torch, tmp_path):
    dcp = torch.distributed.checkpoint
    want = {"a": torch.arange(6), "b": torch.arange(6) * 3}
    reader = ckptfs.dcp.Reader(write(torch, "dcp", want, tmp_path / "saved"))

    class Doubling(dcp.DefaultLoadPlanner):
        buffer = torch.empty(6, device=DEVICE)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(tensor * 2)

    got = {name: torch.zeros(6, dtype=torch.int64, device=DEVICE) for name in want}
    dcp.load(got, storage_reader=reader, planner=Doubling())
    assert_same(got, {name: tensor * 2 for name, tensor in want.items()})


def test_writer_with_a_planner_that_caches(torch, tmp_path):
    dcp = torch.distributed.checkpoint
    for step in range(3):
        state = {"w": torch.full((4,), step, device=DEVICE), "step": step}
        planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        dcp.save(state, storage_writer=ckptfs.dcp.Writer(tmp_path), planner=planner)
        assert_same(ckptfs.load(tmp_path), state)


def test_load_into_views_and_other_dtypes(torch, tmp_path):
    saved = {name: torch.randn(4, 6) for name in ("gaps", "turned", "half", "negated")}
    saved |= {"conv": torch.randn(2, 3, 4, 5), "conj": torch.randn(3, dtype=torch.complex64)}
    path = write(torch, "torch", saved, tmp_path / "saved")
    frame = torch.full((10, 20), 7.0, device=DEVICE)
    got = {
        "gaps": frame[1:5, 2:14:2],
        "turned": torch.zeros(6, 4, device=DEVICE).T,
        "half": torch.zeros(4, 6, dtype=torch.bfloat16, device=DEVICE),
        "negated": torch.zeros(4, 6, dtype=torch.complex64, device=DEVICE).conj().imag,
        "conv": torch.zeros(2, 3, 4, 5, device=DEVICE).to(memory_format=torch.channels_last),
        "conj": torch.zeros(3, dtype=torch.complex64, device=DEVICE).conj(),
    }
    ckptfs.load_into(got, path)
    assert_same(got, saved | {"half": saved["half"].bfloat16()})
    ckptfs.save(got, tmp_path / "views.pack")
    assert_same(ckptfs.load(tmp_path / "views.pack"), got)
    got["gaps"].fill_(7)
    assert (frame == 7).all()


def test_strict_writes_nothing_and_lenient_reports(torch, tmp_path):
    saved = {"a": torch.ones(3), "b": torch.ones(3), "c": torch.ones(3), "step": 5}
    path = write(torch, "pack", saved, tmp_path / "saved")
    a, absent, short = (torch.zeros(n, device=DEVICE) for n in (3, 3, 2))
    state = {"a": a, "step": 0, "absent": absent}
    with pytest.raises(KeyError, match=r"saved.*'absent' is missing"):
        ckptfs.load_into(state, path)
    with pytest.raises(ValueError, match=r"'b': F32 \[3\] does not fit torch.float32 \[2\]"):
        ckptfs.load_into({"a": a, "b": short}, path)
    with pytest.raises(ValueError, match=r"'b'.*meta"):
        ckptfs.load_into({"b": torch.empty(3, device="meta"), "a": a}, path)
    freed = torch.zeros(5, device=DEVICE)[2:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'b'"):
        ckptfs.load_into({"b": freed, "a": a}, path)
    assert not a.any() and state["step"] == 0

    result = ckptfs.load_into(state | {"b": short}, path, strict=False)
    assert (result.missing_keys, list(result.mismatched_keys)) == (["absent"], ["b"])
    assert (result.unexpected_keys, result.report.bytes) == (["c"], 12)
    assert a.all() and not short.any()


def test_ties(torch, tmp_path):
    weight = torch.randn(300, 400, device=DEVICE)
    path = tmp_path / "saved.pack"
    ckptfs.save({"a": weight, "b": weight, "c": weight.T, "d": weight.T}, path)
    assert path.stat().st_size < 2.2 * weight.nbytes
    state = ckptfs.load(path, DEVICE)
    assert state["a"] is state["b"] and state["c"] is state["d"]
    assert_same([state["a"], state["c"]], [weight, weight.T])
    streamed = dict(ckptfs.stream(path, DEVICE))
    assert streamed["a"].data_ptr() != streamed["b"].data_ptr()

    untied = write(torch, "torch", {"a": weight, "b": weight + 1}, tmp_path / "untied")
    target = torch.zeros_like(weight)
    ckptfs.load_into({"a": target, "b": target.detach(), "dropped": target.detach()}, untied)
    assert_same(target, weight + 1)


def test_modules_with_hooks_and_extra_state(torch, tmp_path):
    class Scaled(torch.nn.Linear):
        """Its state dict holds a copy of the weight."""

        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            state[prefix + "weight"] = self.weight.detach().clone()

    want, got = Scaled(3, 3, device=DEVICE), Scaled(3, 3, device=DEVICE)
    want.note = ("tuned", 2)
    ckptfs.load_into(got, write(torch, "pack", want, tmp_path / "saved"))
    assert_same(got.state_dict(), want.state_dict())


def test_autograd_notices_a_load(torch, tmp_path):
    model = torch.nn.Linear(3, 3, device=DEVICE)
    loss = model.weight.square().sum()
    ckptfs.load_into(model, write(torch, "pack", model, tmp_path / "saved"))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("form", FORMATS)
def test_values(torch, tmp_path, form):
    want = {
        "w": torch.ones(1),
        "best": float("inf"),
        "nan": float("nan"),
        "whole": 3.0,
        "big": 1 << 100,
        "text": 'a "b"\n\u00e9',
        "bytes": b"\0\xff",
        "none": None,
        "set": {1, 2},
        "size": torch.Size([2, 3]),
        "dtype": torch.bfloat16,
        "nested": (1, [2.5, (True, None)]),
    }
    path = write(torch, form, want, tmp_path / "saved")
    got = dict.fromkeys(want, 0) | {"w": torch.zeros(1), "nested": (0, [0, (0, 0)])}
    got |= {"set": set(), "size": torch.Size([1])}
    ckptfs.load_into(got, path)
    assert_same(got, want)


@pytest.mark.parametrize("form", FORMATS)
def test_containers_are_never_cut_short(torch, tmp_path, form):
    want = {
        "history": [{"loss": i / 2, "w": torch.ones(i)} for i in range(12)],
        "pairs": [(1, 0.5), (2, 0.25)],
        "best": {"loss": 0.5, 3: "three"},
    }
    path = write(torch, form, want, tmp_path / "saved")
    got = {"history": [], "pairs": [(0, 0)], "best": {}}
    ckptfs.load_into(got, path)
    assert_same(got, want)
    with pytest.raises(ValueError, match="'history': more than 11"):
        ckptfs.load_into({"history": want["history"][:11]}, path)


def test_an_optimizer_of_other_parameters_is_refused(torch, tmp_path):
    path = write(torch, "pack", trained(torch, 1)["optim"], tmp_path / "saved")
    other = torch.optim.AdamW([torch.ones(3, requires_grad=True)])
    with pytest.raises(ValueError, match="2 are stored, not 1"):
        ckptfs.load_into(other, path)
    ckptfs.load_into(other, path, strict=False)
    assert not other.state


def test_save_refuses_two_entries_of_one_name(torch, tmp_path):
    with pytest.raises(ValueError, match=r"'a\.b'"):
        ckptfs.save({"a.b": torch.ones(2), "a": {"b": torch.zeros(2)}}, tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", FORMATS)
def test_objects_are_unpickled_only_on_request(torch, tmp_path, form):
    args = argparse.Namespace(layers=4)
    path = write(torch, form, {"w": torch.ones(2), "args": args}, tmp_path / "saved")
    state = ckptfs.load(path)
    assert isinstance(state["args"], ckptfs.Opaque) and "Namespace" in state["args"].text
    with pytest.raises(ValueError, match="'args'"):
        ckptfs.load_into({"args": None}, path)
    assert ckptfs.load(path, weights_only=False)["args"] == args


def test_every_dtype_survives_save(torch, tmp_path):
    want = ckptfs.load(corpus_case("pt_dtypes")[0], DEVICE)
    ckptfs.save(want, tmp_path / "saved.pack", compress=True)
    got = {name: torch.empty_like(tensor) for name, tensor in want.items()}
    ckptfs.load_into(got, tmp_path / "saved.pack")
    assert_same(got, want)


def test_slices_casts_and_mounts(torch, tmp_path, mount):
    want = {"w": torch.randn(64, 48), "norm": torch.randn(48), "none": torch.ones(0), "step": 4}
    point = mount(write(torch, "dcp", want, tmp_path / "saved"))
    got = ckptfs.load(point, DEVICE, dtype=torch.bfloat16, keep=["norm", "none"])
    assert_same(got, want | {"w": want["w"].bfloat16()})
    assert_same(ckptfs.load(point, mmap=True), want)
    assert_same(ckptfs.open(point)["w"][5:9, 7].torch(DEVICE), want["w"][5:9, 7])


def test_data_loader_workers_share_a_handle(torch, tmp_path):
    want = torch.randn(8, 5)
    rows = ckptfs.open(write(torch, "torch", {"rows": want}, tmp_path / "saved"))["rows"]
    assert_same(rows.torch(), want)
    with warnings.catch_warnings(action="ignore"):
        loader = torch.utils.data.DataLoader(
            rows,
            batch_size=None,
            collate_fn=ckptfs.LazyTensor.torch,
            num_workers=2,
            multiprocessing_context="fork",
        )
        assert_same(torch.stack(list(loader)), want)


def test_a_transformers_model_gives_identical_logits(torch, tmp_path):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    saved, model = (transformers.LlamaForCausalLM(config).to(DEVICE).eval() for _ in range(2))
    saved.save_pretrained(tmp_path, max_shard_size="20KB")
    tokens = torch.randint(99, (2, 9), device=DEVICE)
    assert not torch.equal(model(tokens).logits, saved(tokens).logits)
    ckptfs.load_into(model, tmp_path)
    assert_same(model(tokens).logits, saved(tokens).logits)


@pytest.mark.parametrize("form", FORMATS)
def test_a_module_must_take_all_of_its_stored_tensors(torch, tmp_path, form):
    saved = torch.nn.Linear(3, 3)
    state = {"model": saved.state_dict(), "other": torch.ones(1)}
    path = write(torch, form, state, tmp_path / "saved")
    model = torch.nn.Linear(3, 3, bias=False, device=DEVICE)
    with pytest.raises(ValueError, match=r"'model\.bias' is stored but has no place"):
        ckptfs.load_into({"model": model}, path)
    assert raw(model.weight) != raw(saved.weight)
    result = ckptfs.load_into({"model": model}, path, strict=False)
    assert sorted(result.unexpected_keys) == ["model.bias", "other"]
    ckptfs.load_into(model, path, select="model.w*", strip="model.")
    ckptfs.load_into({"model": model.state_dict()}, path)
    assert_same(model.weight, saved.weight)


@pytest.mark.parametrize("form", FORMATS)
def test_an_object_gets_the_values_that_it_lacks_so_far(torch, tmp_path, form):
    class Tracker:
        def __init__(self, state):
            self.load_state_dict(state)

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    want = {"seen": {"a": 1, "b": 2}, "best": 0.5, "last": {"epoch": 3}, "w": torch.ones(2)}
    got = Tracker({"seen": {"a": 0}, "w": torch.zeros(2)})
    ckptfs.load_into({"t": got}, write(torch, form, {"t": want}, tmp_path / "saved"))
    assert_same(got.state, want)


def test_compiled_modules_load_with_or_without_the_wrappers_name(torch, tmp_path):
    def model():
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to(DEVICE)

    def compiled(module):
        module[0] = torch.compile(module[0], backend="eager")
        return torch.compile(module, backend="eager")

    for wrap in compiled, lambda module: module:
        want, got = wrap(model()), compiled(model())
        assert not ckptfs.load_into(got, write(torch, "pack", want, tmp_path / "saved"))[2]
        assert_same([*got.state_dict().values()], [*want.state_dict().values()])


def test_hooks_run_after_a_load(torch, tmp_path):
    want, got = (torch.nn.Sequential(torch.nn.Linear(3, 3, device=DEVICE)) for _ in range(2))
    seen = []
    got[0].register_load_state_dict_post_hook(lambda it, _: seen.append(it.weight.clone()))
    ckptfs.load_into(got, write(torch, "pack", want, tmp_path / "saved"))
    assert_same(seen, [want[0].weight])


@pytest.mark.parametrize("form", FORMATS)
def test_an_empty_dict_takes_every_entry(torch, tmp_path, form):
    want = {
        "optim": trained(torch, 1)["optim"].state_dict(),
        "keys": {"007": 1, "7": 2, -1: 3, "a": 4, "a.b": 5, "\u0663": 6},
    }
    got = {"optim": {}, "keys": {}}
    ckptfs.load_into(got, write(torch, form, want, tmp_path / "saved"))
    seven = "7" if form in ("torch", "pack") else 7  # DCP turns every key into text
    assert got["keys"] == {"007": 1, seven: 2, -1: 3, "a": 4, "a.b": 5, "\u0663": 6}
    assert_same(got["optim"]["state"], want["optim"]["state"])


def test_a_dict_inside_a_value_keeps_its_keys(torch, tmp_path):
    want, got = {"w": torch.ones(1), "v": ({1: (2, 3)},)}, {"v": ({1: (0, 0)},)}
    ckptfs.load_into(got, write(torch, "torch", want, tmp_path / "saved"))
    assert got["v"] == want["v"]


def test_saving_over_the_source_keeps_objects_that_were_not_unpickled(torch, tmp_path):
    want = {"w": torch.ones(2), "args": argparse.Namespace(layers=4), "kind": torch.optim.Adam}
    path = write(torch, "pack", want, tmp_path / "saved")
    ckptfs.save(ckptfs.load(path), path)
    assert_same(ckptfs.load(path, weights_only=False), want)


def test_views_of_one_storage_keep_their_own_shapes(torch, tmp_path):
    w = torch.randn(40, 40, device=DEVICE)
    want = {"w": w, "flat": w.view(-1), "bits": w.view(torch.int32), "head": w[:3], "no": w[:0]}
    path = write(torch, "pack", want, tmp_path / "saved")
    with torch.inference_mode():
        got = {name: torch.zeros_like(tensor) for name, tensor in want.items()}
        ckptfs.load_into(got, path)
    assert_same([got, ckptfs.load(path)], [want, want])


def test_save_names_the_tensor_that_it_refuses(torch, tmp_path):
    freed = torch.ones(4, 4, device=DEVICE).T
    freed.untyped_storage().resize_(0)
    with warnings.catch_warnings(action="ignore"):
        sparse = torch.eye(2).to_sparse_csr()
    for bad in freed, sparse, torch.ones(2, device="meta"), torch.empty(2, dtype=torch.bits8):
        with pytest.raises((TypeError, ValueError), match="tensor 'bad'"):
            ckptfs.save({"bad": bad}, tmp_path / "saved")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", FORMATS)
def test_every_kind_of_schedule_resumes(torch, tmp_path, form):
    def job(steps):
        kinds = torch.optim.lr_scheduler
        optimizer = torch.optim.SGD([torch.ones(2, requires_grad=True)], 0.1, 0.9)
        parts = [kinds.LinearLR(optimizer), kinds.MultiStepLR(optimizer, [1, 4])]
        made = {"chain": kinds.SequentialLR(optimizer, parts, [2])}
        made |= {"lambda": kinds.LambdaLR(optimizer, lambda step: 0.5**step)}
        for _ in range(steps):
            optimizer.step()
            for schedule in made.values():
                schedule.step()
        return made

    want, got = plain(job(3)), job(0)
    ckptfs.load_into(got, write(torch, form, want | {"w": torch.ones(1)}, tmp_path / "saved"))
    assert plain(got) == want


@pytest.mark.parametrize("form", ["torch", "pack", "packed torch"])
def test_empty_dicts_are_kept(torch, tmp_path, form):
    def optimizer(steps):
        made = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)], 0.1 + steps, steps)
        weight.grad = torch.ones(2)
        made.step()
        return made

    want = {"optim": optimizer(0).state_dict(), "log": [{}, {"a": 1}, {}], "seen": {}}
    path = write(torch, form.split()[-1], want, tmp_path / "saved")
    if form == "packed torch":
        run("pack", path, path := tmp_path / "saved.pack")
    ckptfs.load_into(got := {"optim": {}, "log": [], "seen": collections.Counter("stale")}, path)
    assert got == want and got["seen"]["new"] == 0
    for steps in 0, 1:
        job = {"optim": optimizer(steps), "log": [], "seen": {}}
        assert not ckptfs.load_into(job, path).unexpected_keys
        assert plain(job) == want

    ours, theirs = ({"optim": optimizer(0).state_dict(), "seen": {}} for _ in range(2))
    ours["optim"]["param_groups"][0]["lr"] = 5
    torch.distributed.checkpoint.load(ours, storage_reader=ckptfs.dcp.Reader(path))
    assert ours == theirs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("collectives", [True, False])
def test_reader_nests_names_as_they_were_saved(torch, tmp_path, monkeypatch, collectives):
    from torch.distributed.checkpoint.optimizer import load_sharded_optimizer_state_dict
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

    dcp, job = torch.distributed.checkpoint, trained(torch, 1)
    state = plain(job) | {"optim": get_optimizer_state_dict(job["model"], job["optim"])}
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    path = shutil.copytree(tmp_path / "dcp", tmp_path / "copy")
    if not collectives:
        (path / ".metadata").rename(path / "__0.metadata")
    ours, theirs = ckptfs.dcp.Reader(path), dcp.FileSystemReader(tmp_path / "dcp")
    for keys in None, "optim", {"model.0.weight", "optim.state.1.bias", "step"}:
        got, want = (_load_state_dict_from_keys(keys, storage_reader=it) for it in (ours, theirs))
        assert_same(got, want)
    assert list(got["optim"]["state"]) == ["1.bias"]

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        got, want = (
            load_sharded_optimizer_state_dict(state["model"], "optim", it)["optim"]
            for it in (ours, theirs)
        )
    finally:
        torch.distributed.destroy_process_group()
    assert got["param_groups"] == want["param_groups"]
    assert_same(*(it["state"]["0.weight"]["exp_avg"].local_tensor() for it in (got, want)))


def test_reader_does_not_guess_how_names_were_nested(torch, tmp_path, mount):
    from safetensors.torch import save_file
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys

    def from_keys(keys, path, **options):
        return _load_state_dict_from_keys(keys, storage_reader=ckptfs.dcp.Reader(path, **options))

    flat, nested = {"a.b.c": torch.ones(2)}, {"a": {"b.c": torch.ones(2)}}
    paths = [write(torch, form, nested, tmp_path / form) for form in FORMATS]
    for path in paths[0], mount(paths[1]), *paths[2:]:
        assert_same(from_keys(None, path), nested)
        assert_same(from_keys("a", path), nested)
    with pytest.raises(torch.distributed.checkpoint.CheckpointException, match="was nested"):
        from_keys("a", pathlib.Path(__file__).parents[1] / "pack/fixtures/plain.pack")
    assert list(from_keys(None, paths[1], strip="a.")) == ["b.c"]
    save_file(flat | {"other": torch.ones(1)}, tmp_path / "flat.safetensors")
    assert_same(from_keys("a.b.c", tmp_path / "flat.safetensors"), flat)


# Megatron's metadata needs Megatron to unpickle, and the Hugging Face writer leaves none.
@pytest.mark.parametrize("case", [it for it in CASES if re.match("dcp_(?!megatron|hf)", it)])
def test_reader_has_the_saved_planner_data(torch, monkeypatch, case):
    monkeypatch.setitem(sys.modules, "pathlib._local", pathlib)  # as Python 3.13 names it
    path = corpus_case(case)[0]
    want = {}
    for file in path.glob("*.metadata"):
        want |= pickle.loads(file.read_bytes()).planner_data or {}
    assert dict(ckptfs.dcp.Reader(path).read_metadata().planner_data) == want
