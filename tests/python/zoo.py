"""Modules and objects that load in ways of their own, and random trees of them."""

import functools
import re

import torch
from torch import nn
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

N = 4


class Cached(nn.Linear):
    cache = None

    def _load_from_state_dict(self, *args):
        super()._load_from_state_dict(*args)
        self.cache = self.weight.tolist()


class Extra(nn.Linear):
    def __init__(self, extra):
        super().__init__(N, N)
        self.cache = extra

    def get_extra_state(self):
        return self.cache

    def set_extra_state(self, extra):
        self.cache = extra


class Growing(nn.Module):
    """Takes a buffer of any length, as quantization's observers do."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("seen", torch.randn(length))

    def _load_from_state_dict(self, state, prefix, *args):
        if prefix + "seen" in state:
            self.seen.resize_(state[prefix + "seen"].shape)
        super()._load_from_state_dict(state, prefix, *args)


class Versioned(nn.Linear):
    """Version 1 stored the weight negated."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2 and prefix + "weight" in state:
            state[prefix + "weight"] = -state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, metadata, *args)


class Summing(nn.Sequential):
    cache = None

    def load_state_dict(self, state, strict=True):
        result = super().load_state_dict(state, strict)
        self.cache = [it.sum().item() for it in self.parameters()]
        return result


def matrices(state, prefix):
    """The keys of the square weights, in an order that no format changes."""
    found = (key for key, it in state.items() if getattr(it, "shape", None) == (N, N))
    return sorted(key for key in found if key.startswith(prefix))


def transpose(module, state, prefix, *_):
    for key in matrices(state, prefix)[:1]:
        state[key] = state[key].t()


def exchange(module, state, prefix, *_):
    keys = matrices(state, prefix)
    state.update(zip(keys, [state[key] for key in reversed(keys)], strict=True))


def scale_in_place(module, state, prefix, *_):
    for key in matrices(state, prefix)[-1:]:
        state[key] = state[key].clone().mul_(2)


def remember(module, *_):
    """As a pre-hook it sees the old values, and as a post-hook the new."""
    ready = (it for it in module.parameters() if not nn.parameter.is_lazy(it))
    module.cache = [it.detach().numpy().tobytes() for it in ready]


def clamp(module, _):
    for it in module.parameters():
        if not nn.parameter.is_lazy(it):
            it.data.clamp_(-0.3, 0.3)


def forgive(module, keys):
    keys.unexpected_keys.clear()


def random_leaf(rng, is_source):
    def versioned():
        layer = Versioned(N, N)
        layer._version = version if is_source else 2
        return layer

    length, version = rng.randrange(5) * is_source, rng.choice([1, 2])
    extras = torch.arange(length), {"n": length, 3: [torch.ones(length)]}, ("note", length)
    makers = [
        lambda: nn.Linear(N, N),
        lambda: nn.Linear(N, N, bias=False),
        lambda: nn.BatchNorm1d(N),
        lambda: nn.InstanceNorm1d(N, affine=True, track_running_stats=True),
        lambda: nn.Linear(N, N) if is_source else nn.LazyLinear(N),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(N, N)),
        lambda: nn.utils.spectral_norm(nn.Linear(N, N)),
        lambda: Cached(N, N),
        lambda: Extra(rng.choice(extras)),
        lambda: Growing(length),
        versioned,
    ]
    return rng.choice(makers[: rng.choice([3, None])])()


def random_module(rng, is_source, depth=0):
    if depth == 2 or (depth and rng.random() < 0.6):
        module = random_leaf(rng, is_source)
    else:
        children = [random_module(rng, is_source, depth + 1) for _ in range(rng.randint(1, 3))]
        module = (Summing if rng.random() < 0.1 else nn.Sequential)(*children)
    if rng.random() < 0.15:
        hook = rng.choice([transpose, exchange, scale_in_place, remember])
        # A lazy layer's own hook has left it with arbitrary values by then.
        if hook is not remember or not isinstance(module, nn.LazyLinear):
            module.register_load_state_dict_pre_hook(hook)
    if rng.random() < 0.15:
        module.register_load_state_dict_post_hook(rng.choice([remember, clamp, forgive]))
    return module


def alias_weights(rng, model):
    """Ties some weights: as one parameter, or as views of one buffer that may overlap."""
    layers = [it for it in model.modules() if type(it) is nn.Linear and "weight" in it._parameters]
    flat = torch.randn(2 * N * N)
    for layer in layers:
        start = rng.choice([0, 0, 3, N * N])
        view = flat[start : start + N * N].view(N, N)
        choices = nn.Parameter(view), nn.Parameter(view.T), rng.choice(layers).weight
        layer.weight = rng.choice(choices)


def initialise(model):
    for it in model.buffers():
        it.add_(3)


def damage(rng, state, key):
    kind = rng.choice(["drop", "add", "reshape"])
    if kind == "drop":
        del state[key]
    elif kind == "add":
        state[key + "_more"] = torch.ones(2)
    elif torch.is_tensor(state[key]):
        state[key] = torch.ones(N + 1, N, dtype=state[key].dtype)


def only_misses_ties(error, model):
    """Whether PyTorch failed for the one reason that load_into excuses."""
    state = model.state_dict(keep_vars=True)
    places = {
        key: (it.data_ptr(), it.shape, it.stride())
        for key, it in state.items()
        if torch.is_tensor(it) and not nn.parameter.is_lazy(it)
    }
    missing = re.findall(r'Missing key\(s\) in state_dict: "([^"]*)"\.', str(error))
    return any(key in places and [*places.values()].count(places[key]) > 1 for key in missing)


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Average(Holder):
    """Starts as an alias of a model's weights, and is updated out of place."""

    def __init__(self, model, updated):
        named = model.named_parameters(remove_duplicate=False)
        ready = ((k, it) for k, it in named if not nn.parameter.is_lazy(it))
        self.state = {"shadow": {k: it.detach() / 2 if updated else it.detach() for k, it in ready}}


class Chunked(torch.Tensor):
    """Holds one box of itself, and says so by DCP's protocol."""

    @functools.cached_property
    def part(self):
        return torch.zeros(2, 2)

    def __create_chunk_list__(self):
        return [ChunkStorageMetadata(torch.Size((1, 2)), self.part.shape)]

    def __get_tensor_shard__(self, index):
        return self.part


def everything(job):
    """All that a load may change."""
    state = job["model"].state_dict(keep_vars=True)
    return {
        "model": {k: "lazy" if nn.parameter.is_lazy(it) else it for k, it in state.items()},
        "caches": [getattr(it, "cache", None) for it in job["model"].modules()],
        "objects": [job["holder"].state, job["average"].state],
    }
