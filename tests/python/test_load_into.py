"""load_into beside load_state_dict(torch.load()), on modules and objects with code of their own."""

import collections
import concurrent.futures
import copy
import functools
import random
import weakref

import ckptfs
import numpy as np
import pytest
from python.helpers import DEVICE, assert_same

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]
KEYS = ["a", "b.c", "7", 7, -1, 0, 1, 0.5, (1, "x"), None, "", "x.0", b"raw", "state"]


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def zoo(torch):
    from python import zoo

    return zoo


@pytest.fixture(params=["torch", "pack"])
def saved(request, torch, tmp_path):
    """Writes a state in one of the two formats that record all of it."""

    def write(state):
        state = state.state_dict() if hasattr(state, "state_dict") else state
        (torch.save if request.param == "torch" else ckptfs.save)(state, tmp_path / "saved")
        return tmp_path / "saved"

    return write


def random_state(rng, torch, depth=0):
    kind = rng.choice(["dict"] if not depth else ["dict", "list", "tuple", "tensor", "value"] * 2)
    if kind == "value" or depth > 2:
        return rng.choice([3, 0.25, "text", None, (1, 2), [], {}, [1.5]])
    if kind == "tensor":
        return torch.randn(rng.randrange(4)).to(rng.choice([torch.float32, torch.int64]))
    items = [random_state(rng, torch, depth + 1) for _ in range(rng.randint(1, 3))]
    if kind == "dict":
        keys = {str(key): key for key in rng.sample(KEYS, len(items))}.values()
        return rng.choice([dict, collections.OrderedDict])(zip(keys, items, strict=False))
    return items if kind == "list" else tuple(items)


def random_job(zoo, torch, seed, values, is_source):
    """The same seed gives the same structure. A source may lack the ties and have an entry more."""
    rng = random.Random(seed)
    torch.manual_seed(values)
    model = zoo.random_module(rng, is_source)
    if rng.random() < 0.7 and not (rng.random() < 0.5 and is_source):
        zoo.alias_weights(random.Random(seed), model)
    if is_source:
        zoo.initialise(model)
    holder = zoo.Holder({"data": random_state(random.Random(values), torch) if is_source else {}})
    job = [("model", model), ("holder", holder), ("average", zoo.Average(model, is_source))]
    random.Random(seed).shuffle(job)
    return dict(job)


def compare(torch, zoo, saved, seed):
    """Whether PyTorch took the state."""
    state = {k: it.state_dict() for k, it in random_job(zoo, torch, seed, seed, True).items()}
    rng = random.Random(-seed)
    if rng.random() < 0.3:
        zoo.damage(rng, state["model"], rng.choice([*state["model"]]))
    ours, theirs, before = (random_job(zoo, torch, seed, -1, False) for _ in range(3))
    path, state = saved(state), copy.deepcopy(state)
    try:
        for key, item in theirs.items():
            item.load_state_dict(state[key])
    except RuntimeError as error:
        if zoo.only_misses_ties(error, before["model"]):
            return False
        with pytest.raises((KeyError, ValueError, RuntimeError)):
            ckptfs.load_into(ours, path)
        theirs = before
    else:
        ckptfs.load_into(ours, path)
    assert_same(zoo.everything(ours), zoo.everything(theirs))
    return theirs is not before


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_random_jobs_load_as_in_pytorch(torch, zoo, saved, first):
    taken = 0
    for seed in range(first, first + 40):
        print("seed", seed)
        taken += compare(torch, zoo, saved, seed)
    assert 20 < taken < 40


@pytest.fixture
def addresses(monkeypatch):
    """The destinations that the library is given, by load."""
    seen = collections.defaultdict(set)
    add, add_dense = ckptfs._core.load_add, ckptfs._core.load_add_dense

    def spy(*args):
        seen[args[0]].add(args[5])
        add(*args)

    def dense_spy(*args):
        if (devices := add_dense(*args)) is not None:
            seen[args[0]].update(it.data_ptr() for it in args[3])
        return devices

    monkeypatch.setattr(ckptfs._core, "load_add", spy)
    monkeypatch.setattr(ckptfs._core, "load_add_dense", dense_spy)
    return seen


def test_renaming_hooks_keep_one_load_and_need_no_copy(torch, zoo, saved, addresses):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def model(wrap):
        layers = (torch.nn.Sequential(torch.nn.Linear(3, 3)) for _ in range(5))
        return torch.nn.Sequential(*map(wrap, layers)).to(DEVICE)

    want, got = model(lambda it: it), model(checkpoint_wrapper)
    ckptfs.load_into(got, saved(want))
    assert_same(got.state_dict(), want.state_dict())
    assert [*addresses.values()] == [{it.data_ptr() for it in got.parameters()}]


PLACES = ["pre", "disguised", "override", "root", "post", "sibling", "extra", "wrapped", "earlier"]


@pytest.mark.parametrize("place", PLACES)
def test_foreign_code_sees_what_it_would_in_pytorch(torch, zoo, saved, place):
    """It looks from another thread, as an extension would: PyTorch shows neither to a mode."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    nn, pool = torch.nn, concurrent.futures.ThreadPoolExecutor(1)

    def job(seed, seen):
        def look(state=None):
            tensors = dict(state or {}) | {"first": first.weight, "own": model[1].weight}
            tensors |= dict(model.named_parameters())
            seen.append(pool.submit(lambda: {k: it.tolist() for k, it in tensors.items()}).result())

        class Parent(nn.Sequential):
            def _load_from_state_dict(self, state, *args):
                look(state)
                super()._load_from_state_dict(state, *args)

        class Root(nn.Sequential):
            def load_state_dict(self, state):
                look(state)
                super().load_state_dict(state)
                look()

        class Extra(zoo.Extra):
            def set_extra_state(self, _):
                look()

        def hook(_, state, *rest):
            look(state)

        torch.manual_seed(seed)
        first, own = nn.Linear(4, 4), Extra(1) if place == "extra" else nn.Linear(4, 4)
        inner = (Parent if place == "override" else nn.Sequential)(nn.Linear(4, 4), nn.Linear(4, 4))
        outer = checkpoint_wrapper(nn.Sequential(inner)) if place == "wrapped" else inner
        model = (Root if place == "root" else nn.Sequential)(outer, own, nn.ReLU(), nn.Linear(4, 4))
        if place in ("pre", "wrapped", "earlier"):
            (model if place == "earlier" else inner).register_load_state_dict_pre_hook(hook)
        elif place == "disguised":
            inner.register_load_state_dict_pre_hook(functools.wraps(nn.Module.cpu)(hook))
        elif place in ("post", "sibling"):
            part = inner if place == "post" else model[2]
            part.register_load_state_dict_post_hook(lambda *_: look())
        return {"first": first, "model": model}

    state, ours, theirs = {k: it.state_dict() for k, it in job(0, []).items()}, [], []
    with pool:
        for key, item in job(1, theirs).items():
            item.load_state_dict(state[key])
        ckptfs.load_into(job(1, ours), saved(state))
    assert ours == theirs != []


def test_foreign_code_costs_a_copy_of_its_own_entries_alone(torch, zoo, saved, addresses):
    def made():
        return torch.nn.Sequential(zoo.Extra(1), zoo.Cached(4, 4), torch.nn.Linear(4, 4))

    got = made()
    got.register_load_state_dict_post_hook(lambda *_: None)
    path = saved(want := made())
    ckptfs.load_into(got, path)
    assert_same(got.state_dict(), want.state_dict())
    direct = set().union(*addresses.values())
    assert [it.weight.data_ptr() in direct for it in got] == [True, False, True]


def test_a_hook_gets_a_container_that_the_module_lacks(torch, saved):
    def made():
        return torch.nn.ModuleDict({"body": torch.nn.Linear(2, 2)})

    def take(module, state, *_):
        module.old = state.pop("old", None), state.pop("body.scales", None)

    state, old = made().state_dict(), ({"a": 1, "b": {"c": torch.ones(1)}}, [torch.ones(2)])
    (got := made()).register_load_state_dict_pre_hook(take)
    ckptfs.load_into({"m": got}, saved({"m": state | {"old": old[0], "body.scales": old[1]}}))
    assert_same([got.old, got.state_dict()], [old, state])
    with pytest.raises(KeyError, match=r"try strip='run\.'"):
        ckptfs.load_into(got, saved({"run": state}))


def test_the_advice_of_an_error_works(torch, saved):
    model = torch.nn.Linear(2, 2)
    job = saved({"model": model.state_dict(), "rng": torch.get_rng_state()})
    with pytest.raises(KeyError, match=r"try select='model\.\*', strip='model\.'"):
        ckptfs.load_into(model, job)
    ckptfs.load_into(model, job, select="model.*", strip="model.")
    with pytest.raises(ValueError, match=r"no place here\. strict=False skips"):
        ckptfs.load_into(model, job, strip="model.")
    with pytest.raises(KeyError, match=r"'0\.' here seem to be stored without that prefix"):
        ckptfs.load_into(torch.nn.Sequential(model), saved(model.state_dict()))


Pair = collections.namedtuple("Pair", "left right")


class Settings(dict):
    def __init__(self, *, rate):
        super().__init__(rate=rate)


class Layers(list):
    pass


def test_an_object_gets_its_state_in_order_and_in_kind(torch, zoo, saved):
    one = functools.partial(torch.ones, 1)
    state = {
        "a": 1,
        "b": {"x": None, "y": [], "z": one(), "nested": {"n": 2, "t": one()}, "last": 3},
        "object": {"c": collections.Counter(), "d": collections.defaultdict(list)},
        "array": np.arange(3),
        "learned": [one(requires_grad=True), torch.nn.Parameter(one()), one()],
        "frozen": torch.nn.Parameter(one(), requires_grad=False),
    }
    ckptfs.load_into(got := zoo.Holder({}), saved(state))
    assert repr(got.state) == repr(state)


@pytest.mark.parametrize("kind", ["named", "dict", "list"])
def test_a_container_keeps_its_class_or_is_refused(torch, zoo, saved, kind):
    def made(tensor):
        kinds = {"named": Pair(tensor, 2), "dict": Settings(rate=tensor), "list": Layers([tensor])}
        return {"v": kinds[kind]}

    path = saved(want := made(torch.ones(1)))
    with pytest.raises(ValueError, match="class of its container is not plain data"):
        ckptfs.load_into(zoo.Holder({}), path)
    for like, weights_only in (made(torch.zeros(1)), True), ({}, False):
        ckptfs.load_into(got := zoo.Holder(like), path, weights_only=weights_only)
        assert type(got.state["v"]) is type(want["v"])
        assert_same(got.state, want)


def test_a_deque_keeps_its_bound(torch, zoo, tmp_path):
    state = {"replay": collections.deque([torch.ones(1), {"reward": 2}], maxlen=5)}
    torch.save(state, tmp_path / "a.pt")
    ckptfs.load_into(got := zoo.Holder({}), tmp_path / "a.pt")
    assert repr(got.state) == repr(state)


@pytest.mark.parametrize("keep", ["parameter", "data", "assign", "dict", "numpy"])
def test_a_parent_may_keep_what_it_is_given(torch, saved, keep):
    class Parent(torch.nn.Sequential):
        def load_state_dict(self, state):
            weight = state["0.weight"]
            if keep == "parameter":
                self[0].weight = torch.nn.Parameter(weight)
            elif keep == "data":
                self[0].weight.data = weight
            elif keep == "numpy":
                self[0].weight.data = torch.tensor(weight.numpy())
            else:
                self.kept = state if keep == "dict" else None
                super().load_state_dict(state, assign=keep == "assign")

    want, got = (Parent(torch.nn.Linear(30, 30, bias=False)) for _ in range(2))
    ckptfs.load_into(got, saved(want))
    assert_same(got.state_dict(), want.state_dict())
    assert type(got[0].weight) is torch.nn.Parameter
    if keep == "dict":
        assert_same(got.kept, want.state_dict())


def test_old_layouts_and_lenient_loads_go_through_hooks(torch, saved):
    nn = torch.nn
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 3)), nn.BatchNorm1d(3), nn.Linear(3, 2))
    state = {k: it for k, it in old.state_dict().items() if "num_batches" not in k}
    new = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 5, bias=False))
    nn.utils.parametrizations.weight_norm(new[0])
    before = copy.deepcopy(new.state_dict())
    with pytest.raises(ValueError, match=r"'2\.weight'"):
        ckptfs.load_into(new, saved(state))
    assert_same(new.state_dict(), before)
    result = ckptfs.load_into(new, saved(state), strict=False)
    assert (result[0], [*result[1]], result[2]) == ([], ["2.weight"], ["2.bias"])
    assert_same([new[0].weight, new[2].weight], [old[0].weight, before["2.weight"]])


def test_an_optimizer_leaves_alone_what_its_state_aliases(torch, saved):
    def job(value):
        model = torch.nn.Linear(2, 2, bias=False, device=DEVICE)
        optimizer = torch.optim.SGD(model.parameters())
        anchor = model.weight.detach() if value is None else torch.full_like(model.weight, value)
        optimizer.state[model.weight] = {"anchor": anchor, "own": anchor + 1}
        return {"model": model, "optim": optimizer}

    want, got = {key: it.state_dict() for key, it in job(5).items()}, job(None)
    own = got["optim"].state_dict()["state"][0]["own"]
    ckptfs.load_into(got, saved(want))
    assert_same({key: it.state_dict() for key, it in got.items()}, want)
    assert_same(own, want["optim"]["state"][0]["own"])


def test_a_meta_model_gets_memory_and_keeps_its_ties(torch, saved):
    def job():
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
        model[1].weight = model[0].weight
        model[2].weight = torch.nn.Parameter(model[0].weight.detach().T, requires_grad=False)
        model.append(torch.nn.BatchNorm1d(4))
        return {"optim": torch.optim.Adam(model.parameters()), "model": model}

    want = job()
    want["model"](torch.randn(3, 4)).square().sum().backward()
    want["optim"].step()
    state = {key: it.state_dict() for key, it in want.items()}
    with torch.device("meta"):
        got = job()
    model, path = got["model"], saved(state)
    with pytest.raises(KeyError, match="'step' is missing"):
        ckptfs.load_into(got | {"step": 0}, path, device=DEVICE)
    assert all(it.is_meta for it in model.parameters())
    ckptfs.load_into(got, path, device=DEVICE)
    assert_same({key: it.state_dict() for key, it in got.items()}, state)
    assert model[1].weight is model[0].weight is got["optim"].param_groups[0]["params"][0]
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()
    assert [model[i].weight.requires_grad for i in (0, 2)] == [True, False]
    assert {it.device.type for it in model.state_dict().values()} == {torch.device(DEVICE).type}


@pytest.mark.parametrize("kind", ["buffer", "attribute", "missing"])
def test_a_meta_tensor_that_nothing_sets_is_named(torch, saved, kind):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, device="meta"))
    table = torch.ones(2, device="meta")
    if kind == "attribute":
        model[0].table = table
    else:
        model[0].register_buffer("table", table, persistent=kind == "missing")
    with pytest.raises(ValueError, match=r"set '0\.table'"):
        ckptfs.load_into(model, saved(torch.nn.Sequential(torch.nn.Linear(2, 2))), strict=False)
    assert model[0].weight.is_meta


@pytest.mark.parametrize("layer", ["Linear", "BatchNorm1d"])
@pytest.mark.parametrize("strict", [True, False])
def test_a_load_that_matches_nothing_suggests_the_prefix(torch, saved, layer, strict):
    model = getattr(torch.nn, layer)(2, 2)
    path = saved({"run": {"module": model.state_dict()}, "step": 1})
    with pytest.raises(KeyError, match=r"try strip='run\.module\.'"):
        ckptfs.load_into(model, path, strict=strict)
    with pytest.raises(KeyError, match=r"'run\.' here .* 'run\.module\.'"):
        ckptfs.load_into({"run": model, "step": 0}, path, strict=strict)
    with pytest.raises(KeyError, match=r"'head\.' here"):
        ckptfs.load_into({"head": model.state_dict()}, path, strict=strict)
    assert ckptfs.load_into({"other": model, "step": 0}, path, strict=False).missing_keys


def test_shards_with_their_own_offsets(torch, zoo, saved, monkeypatch):
    from torch.distributed._shard.sharded_tensor import Shard, ShardedTensor, ShardMetadata

    whole = torch.arange(24.0).reshape(6, 4)
    path = saved({"w": whole})

    def fielded():
        local = torch.full((5, 4), -1.0, device=DEVICE)
        local.global_shape, local.global_offsets = (6, 4), ((0, 0), (4, 0))
        local.local_offsets, local.local_sizes = ((3, 0), (0, 0)), ((2, 4), (2, 4))
        return local

    holder, hooked = zoo.Holder({"w": fielded()}), torch.nn.Module()
    hooked.register_buffer("w", fielded())
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    for target in (state := {"w": fielded()}), holder, hooked:
        ckptfs.load_into(target, path)
    want = torch.cat([whole[4:], torch.full((1, 4), -1.0), whole[:2]])
    assert_same([state["w"], holder.state["w"], hooked.w], [want] * 3)
    state["w"].global_offsets = (0, 0), (5, 0)
    with pytest.raises(ValueError, match="outside"):
        ckptfs.load_into(state, path)

    ckptfs.load_into({"w": (chunked := torch.zeros(6, 4).as_subclass(zoo.Chunked))}, path)
    assert_same(chunked.part, whole[1:3, 2:])

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        shards = [
            Shard(torch.zeros(6, 2), ShardMetadata([0, at], [6, 2], "rank:0/cpu")) for at in (2, 0)
        ]
        ckptfs.load_into({"w": ShardedTensor._init_from_local_shards(shards, 6, 4)}, path)
    finally:
        dist.destroy_process_group()
    assert_same([it.tensor for it in shards], [whole[:, 2:], whole[:, :2]])


def test_a_load_keeps_the_memory_that_it_writes(torch, saved):
    model, alive = torch.nn.Linear(64, 64, bias=False, device=DEVICE), []
    storage = weakref.ref(model.weight.untyped_storage())

    def swap(*_):
        model.weight.data = torch.zeros_like(model.weight)
        alive.append(storage() is not None)

    ckptfs.load_into(model, saved(model), progress=swap)
    assert alive and all(alive) and storage() is None


@pytest.mark.parametrize("steps", [0, 1])
def test_a_job_that_the_first_release_saved_resumes(torch, steps):
    from python.released_job import FIXTURES, new_job, state_of, train

    want, got, twin = torch.load(FIXTURES / "job-expected.pt"), new_job(), new_job()
    train(got, steps)
    assert not ckptfs.load_into(got, FIXTURES / "job.pack").unexpected_keys
    for key in "model", "optim", "schedule":
        twin[key].load_state_dict(want[key])
    # What a later PyTorch adds to a state dict is the same in both.
    own = state_of(twin) | {"data": want["data"], "step": 3}
    assert_same(state_of(got), own)
    for job in got, twin:
        train(job, 3)
    assert_same(got["model"].state_dict(), twin["model"].state_dict())


@pytest.mark.parametrize("steps", [0, 1])
def test_a_pack_without_key_paths_resumes_a_job(torch, zoo, tmp_path, monkeypatch, steps):
    from python.test_torch import plain, trained

    want = plain(trained(torch, 3)) | {"data": {"seen": {"a.tar": 1, 7: [torch.ones(2)]}}}
    ckptfs.save(want, tmp_path / "saved")
    monkeypatch.setattr(ckptfs.Checkpoint, "_steps", lambda *_: None)
    got = trained(torch, steps) | {"data": zoo.Holder({"seen": {"a.tar": 0}})}
    assert not ckptfs.load_into(got, tmp_path / "saved").unexpected_keys
    assert_same(plain(got), want)


@pytest.mark.parametrize("kind", ["LBFGS", "RMSprop", "NAdam"])
def test_other_optimizers_resume(torch, saved, kind):
    def made(steps):
        weight = torch.arange(3.0, device=DEVICE, requires_grad=True)
        optimizer = getattr(torch.optim, kind)([("layer.weight", weight)], lr=0.1)

        def closure():
            optimizer.zero_grad()
            (loss := (weight - 5).pow(4).sum()).backward()
            return loss

        for _ in range(steps):
            optimizer.step(closure)
        return optimizer

    for before, after in (0, 2), (2, 1), (1, 0):
        want, got = made(after).state_dict(), made(before)
        ckptfs.load_into(got, saved(want))
        assert_same(got.state_dict(), want)


def test_fsdp_on_the_meta_device(torch, saved, monkeypatch):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    class App:
        def __init__(self, model):
            self.model, self.optimizer = model, torch.optim.Adam(model.parameters())

        def state_dict(self):
            return dict(zip("mo", get_state_dict(self.model, self.optimizer), strict=True))

        def load_state_dict(self, state):
            parts = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
            set_state_dict(self.model, self.optimizer, **parts)

    def model():
        return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 3))

    def rename(module, state, *_):
        for key in [*state]:
            state[key.replace("old.", "1.")] = state.pop(key) * 2

    want, inputs, dist = App(model()), torch.randn(2, 3), torch.distributed
    path = saved(want)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        with torch.device("meta"):
            got = fully_shard(model(), mesh=mesh)
        ckptfs.load_into({"m": got}, path)
        hooked = fully_shard(model(), mesh=mesh)
        hooked.register_load_state_dict_pre_hook(rename)
        old = {k.replace("1.", "old."): it / 2 for k, it in want.model.state_dict().items()}
        ckptfs.save(old, path.with_name("old"))
        ckptfs.load_into(hooked, path.with_name("old"))
        app = App(fully_shard(model(), mesh=mesh))
        ckptfs.load_into(app, path)
        assert_same(app.state_dict(), want.state_dict())
        for it in got, hooked, app.model:
            assert_same(it(inputs), want.model(inputs))
    finally:
        dist.destroy_process_group()


def test_hooks_where_parameters_are_swapped(torch, saved):
    want, hooked = (torch.nn.Sequential(torch.nn.Linear(3, 3)) for _ in range(2))
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ckptfs.load_into(hooked, saved(want))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert_same(hooked.state_dict(), want.state_dict())
