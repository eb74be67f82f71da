"""What the installed PyTorch and the libraries on it write reads as their own loaders read it."""

import importlib
import json
import mmap
import multiprocessing
import os
import random

import pytest
from formats.craft import contents, manifest
from support import refusal, run

pytestmark = pytest.mark.torch


def raw(tensor):
    import torch

    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def tensors_in(value, path=()):
    import torch

    if isinstance(value, torch.Tensor):
        return {".".join(map(str, path)): value}
    items = value.items() if isinstance(value, dict) else ()
    items = enumerate(value) if isinstance(value, list | tuple) else items
    return {n: t for key, item in items for n, t in tensors_in(item, (*path, key)).items()}


def assert_holds(path, state):
    expected, found = tensors_in(state), manifest(path)["tensors"]
    assert expected
    assert {n: t["shape"] for n, t in found.items()} == {n: [*t.shape] for n, t in expected.items()}
    for name, tensor in expected.items():
        assert run("cat", path, "--", name).stdout == raw(tensor), name


def random_views(count):
    import torch

    rng, views = random.Random(0), {}
    torch.manual_seed(0)
    for number in range(count):
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 5))]
        view = torch.randn(shape, dtype=rng.choice([torch.bfloat16, torch.float64, torch.cfloat]))
        view = view[tuple(slice(rng.randint(0, n // 2), None, rng.randint(1, 2)) for n in shape)]
        view = view.permute(rng.sample(range(len(shape)), len(shape)))
        view = view.expand(2, *view.shape) if rng.random() < 0.2 else view
        views[f"v{number}"] = rng.choice([view, view.conj(), torch._neg_view(view)])
    return views


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_views(tmp_path, protocol, is_zip):
    import torch

    state = random_views(60) | {"p": torch.nn.Parameter(torch.ones(2)), "t": torch.ones(3)}
    state["p"].note = state["t"].note = "an attribute"
    path = tmp_path / "a.pt"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_holds(path, state)


def test_views_in_dcp(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = random_views(60)
    dcp.save(state, checkpoint_id=tmp_path)
    assert_holds(tmp_path, state)


def test_torch_save_gives_the_names_that_dcp_gives(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"pairs": [(1, 0.5), [2]], "rng": random.getstate(), "groups": [[{"a": 1}], 2]}
    state |= {"tuple": ({"a": 1},), "tensors": [[torch.ones(1)], [1]], "none": {}, "empty": []}
    state["keys"] = dict.fromkeys([7, 0.5, None, True, (), (1,), (1, "a", (None, -2))], 1)
    torch.save(state, tmp_path / "a.pt")
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    ours, theirs = manifest(tmp_path / "a.pt"), manifest(tmp_path / "dcp")
    assert set(ours["values"]) == {*theirs["values"], "none"}  # DCP loses an empty dict
    assert set(ours["tensors"]) == set(theirs["tensors"]) == {"tensors.0.0"}


def test_zip64(tmp_path):
    import torch

    class Sparse:
        """Seeks over the one large write, which is of zeros."""

        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            return self.file.seek(len(data), 1) if len(data) > 1 << 30 else self.file.write(data)

    size = (4 << 30) + 4096
    zeros = torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    path, after = tmp_path / "a.pt", torch.arange(9)
    with path.open("wb") as file:
        torch.save({"zeros": zeros, "after": after}, Sparse(file))
    assert run("cat", path, "after").stdout == raw(after)
    assert run("cat", path, "zeros", f"{size - 99}:").stdout == bytes(99)
    path.unlink()


def test_large_zstd_items(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._extension import ZStandard

    torch.manual_seed(0)
    state = {
        "w": torch.randn(3000, 2001),
        "t": torch.randn(1500, 1001).t(),
        "zeros": torch.zeros(1 << 22),
    }
    writer = dcp.FileSystemWriter(tmp_path, _extensions=[ZStandard()])
    dcp.save(state | {"step": 4}, storage_writer=writer)
    assert_holds(tmp_path, state)
    assert run("cat", tmp_path, "w", "1000:2900,7:19").stdout == raw(state["w"][1000:2900, 7:19])
    assert run("cat", tmp_path, "step").stdout == b"4\n"
    run("verify", tmp_path)


def test_unsupported_tensors(tmp_path):
    import torch

    for cause, make in {
        "sparse": lambda: torch.eye(2).to_sparse(),
        "quantized": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "meta": lambda: torch.ones(2, device="meta"),
    }.items():
        torch.save({"odd": make()}, tmp_path / "a.pt")
        assert f"a.pt: tensor 'odd': {cause} tensors" in refusal("ls", tmp_path / "a.pt")


def test_writer_settings(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.utils.serialization import config

    state = random_views(5)
    with config.patch({"save.compute_crc32": False, "save.storage_alignment": 4096}):
        torch.save(state, tmp_path / "a.pt")
        dcp.save(state, checkpoint_id=tmp_path / "dcp")
    assert_holds(tmp_path / "a.pt", state)
    assert_holds(tmp_path / "dcp", state)
    run("verify", tmp_path)


def test_numpy_values(tmp_path):
    import numpy as np
    import torch

    path, state = tmp_path / "a.pt", {"w": torch.ones(2)}
    torch.save(state | {"best": np.float64(0.25), "rng": np.random.get_state()}, path)
    assert_holds(path, state)
    assert run("cat", path, "best").stdout == b"0.25\n"
    scalars = [np.float32(0.1), np.bool_(True), np.int8(-3), np.int32(-5), np.int64(-(2**63))]
    scalars += [np.uint8(200), np.uint64(2**64 - 1)]
    torch.save({"all": scalars}, path)
    assert run("cat", path, "all").stdout.decode() == json.dumps([x.item() for x in scalars]) + "\n"


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_modules(tmp_path, is_zip):
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(2, 3, bias=False), nn.ModuleDict({"norm": nn.BatchNorm1d(3)}))
    path, state = tmp_path / "a.pt", model.state_dict()
    torch.save(model, path, _use_new_zipfile_serialization=is_zip)
    assert_holds(path, state)
    torch.save({"model": model, "more": [model]}, path, _use_new_zipfile_serialization=is_zip)
    assert_holds(path, {"model": state, "more": [state]})
    assert b'"in_features": 2' in run("cat", path, "model").stdout


def test_tensors_as_keys(tmp_path):
    import torch

    optimizer = torch.optim.Adam(weights := [torch.ones(2, requires_grad=True) for _ in range(2)])
    (weights[0] - weights[1]).sum().backward()
    optimizer.step()
    torch.save(optimizer.state, tmp_path / "a.pt")
    assert_holds(tmp_path / "a.pt", optimizer.state_dict()["state"])


@pytest.mark.parametrize("kind", ["zip", "no CRCs", "legacy"])
def test_plain_tensors_of_ranks(tmp_path, kind):
    import torch
    from torch.utils.serialization import config

    whole = torch.arange(200_000.0)
    for rank in range(2):
        late = whole.clone()
        late[-1] = rank
        state = {"same": whole, "same_view": torch.cat([whole[:rank], whole])[rank:]}
        state |= {"late": late, "view": whole.chunk(2)[rank], "uneven": torch.ones(2 - rank)}
        state |= {"turned": whole[:4].view(2, 2).transpose(0, rank)}
        path = tmp_path / f"model_world_size_2_rank_{rank}.pt"
        with config.patch({"save.compute_crc32": kind == "zip"}):
            torch.save(state, path, _use_new_zipfile_serialization=kind != "legacy")
    shards = ["late", "view", "uneven", "turned"]
    for name in shards:
        assert {*contents(tmp_path, f"--select={name}")} == {f"{name}@rank0", f"{name}@rank1"}
    found = contents(tmp_path, *(f"--exclude={name}" for name in shards))
    assert found == {"same": raw(whole), "same_view": raw(whole)}


def save_as_rank(folder, rank, whole):
    """FSDP2, tensor parallelism and both, as one of six ranks sees them."""
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def spread(name, mesh, *placements):
        return distribute_tensor(whole[name].clone(), mesh, placements, src_data_rank=None)

    dist.init_process_group("fake", rank=rank, world_size=6, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
        layer = torch.nn.Module()
        layer.both = torch.nn.Parameter(spread("both", mesh["tp"], Shard(0)))
        fully_shard(layer, mesh=mesh["dp"])
        state = layer.state_dict() | {
            "rows": spread("rows", mesh["dp"], Shard(0)),
            "few": spread("few", mesh, Shard(0), Shard(0)),
            "grid": spread("grid", mesh, Shard(1), Shard(0)),
            "replicas": spread("replicas", mesh, Replicate(), Shard(1)),
            "plain": whole["plain"],
        }
        torch.save(state, folder / f"model_world_size_6_rank_{rank}.pt")
        partial = DTensor.from_local(whole["plain"], mesh["tp"], [Partial()])
        torch.save({"sum": partial}, folder / "partial.pt")
    finally:
        dist.destroy_process_group()


def test_a_file_for_each_rank(tmp_path):
    import torch

    whole = {name: torch.randn(7, 5) for name in ["rows", "grid", "replicas", "plain"]}
    whole |= {"both": torch.randn(14, 3), "few": torch.randn(2, 3)}
    importlib.import_module("torch.distributed.fsdp")  # once, and not in each child
    for rank in range(6):
        # PyTorch caches meshes, so one process cannot play two ranks.
        child = multiprocessing.get_context("fork").Process(
            target=save_as_rank, args=(tmp_path, rank, whole)
        )
        child.start()
        child.join()
        assert child.exitcode == 0
    assert_holds(tmp_path, whole)
    assert "tensor 'rows'" in refusal("cat", tmp_path / "model_world_size_6_rank_0.pt", "rows")
    assert "tensor 'sum': the placement 'Partial'" in refusal("ls", tmp_path / "partial.pt")


def test_accelerate(tmp_path):
    import torch
    from accelerate import Accelerator
    from safetensors.torch import load_file

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(4, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    model, _, optimizer = accelerator.prepare(model, torch.nn.Linear(4, 3), optimizer)
    accelerator.backward(model(torch.ones(4)).sum())
    optimizer.step()
    accelerator.save_state(tmp_path)
    assert_holds(tmp_path, load_file(tmp_path / "model.safetensors"))
    assert_holds(tmp_path / "model_1.safetensors", load_file(tmp_path / "model_1.safetensors"))
    for file in ["optimizer.bin", "random_states_0.pkl"]:
        assert_holds(tmp_path / file, torch.load(tmp_path / file, weights_only=False))


def test_lightning(tmp_path):
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters({"width": width})
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width)
            )

        def training_step(self, batch):
            return self.layers(batch).square().sum()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])]

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=tmp_path, logger=False
    )
    trainer.fit(Model(3), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
    path = trainer.checkpoint_callback.best_model_path
    assert_holds(path, torch.load(path, weights_only=False))
    assert run("cat", path, "global_step").stdout == b"2\n"
    assert run("cat", path, "hyper_parameters.width").stdout == b"3\n"


def test_transformers_saving_twice(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    for shard_size in ["4KB", "1GB"]:
        model = transformers.LlamaForCausalLM(config)
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
        assert ("model.safetensors" in os.listdir(tmp_path)) == (shard_size == "1GB")
        assert_holds(tmp_path, model.state_dict())
