"""The real vLLM, on a CPU: with --load-format ckptfs it must hold and say the same."""

import os
import shlex
from unittest import mock

import pytest
from engines import kit, models
from engines.kit import case, step
from remote.servers import Server, files_of, running_minio
from support import mounted

from docs import pages

MODELS = [*models.PLAIN, *models.QUANTIZED]
DRAFT = {"method": "draft_model", "num_speculative_tokens": 1}
TP2 = {"tensor_parallel_size": 2}

STEPS = {f"{name} step 1": step(name) for name in models.TITAN}
SPLIT_STEPS = {f"{name} step 2": step(name, **TP2) for name in models.TITAN}
STEPS["ZeRO-3 step 1"] = case("zero3", "zero3-step")
SPLIT_STEPS["ZeRO-3 step 2"] = case("zero3", "zero3-step", **TP2)
SOURCES = {
    "shards": case("llama-later"),
    "torch.save": case("llama-bin"),
    "a name in two files": case("llama-patched"),
    "DCP": case("llama", "llama-dcp"),
    "pack": case("llama", "llama.pack"),
    "mount": case("llama", "mount/llama.pack"),
    "a mount's safetensors": case("llama", "mount/llama.pack/safetensors"),
    "a head that the config calls tied": case("llama-mistied", "llama-mistied.pack"),
    "cast": case("llama", "llama.pack", dtype="float32"),
    "options": case("llama") | {"ours": {"model_loader_extra_config": {"io": "direct"}}},
    "draft": case("llama", speculative_config=DRAFT | {"model": "llama-later"})
    | {"ours": {"speculative_config": DRAFT | {"model": "llama-later.pack"}}},
}
URLS = {"a folder's URL": "llama", "a pack's URL": "llama.pack"}
SPLITS = {
    "experts": case("qwen3-moe", enable_expert_parallel=True, **TP2),
    "packed experts": case("qwen3-moe", "qwen3-moe.pack", **TP2),
    "packed GPTQ": case("llama+gptq", "llama+gptq.pack", **TP2),
}
STAGES = {"stages": case("llama", pipeline_parallel_size=2)}
ONLINE = {"online": case("llama", quantization="fp8_per_tensor", **TP2)}
DELTA = {"delta": kit.delta(sleeps=False, **TP2)}
RELOADS = {
    "reload": case("llama", reload="llama-later", **TP2) | {"ours": {"reload": "llama-later.pack"}},
    "reload experts": case("qwen3-moe", reload="qwen3-moe", **TP2),
    "reload step": step("titan05-llama", reload="titan05-llama", **TP2),
}
RELOADS["reload step"]["ours"]["reload"] = "titan05-llama-step"

# What the manual's commands name. A folder stands in for the hub id here.
NAMED = {
    "Qwen/Qwen3-8B": "llama",
    "model.pack": "llama.pack",
    "outputs/checkpoint/step-500": "titan05-llama-step",
    "assets/hf/Llama-3.1-8B": "titan05-llama-assets",
}
COMMANDS = {
    shlex.join(words): case("titan05-llama" if "step" in words[2] else "llama", cwd="manual")
    | {"ours": {"command": words}}
    for words in pages.commands("vllm serve ")
}


@pytest.fixture(scope="module")
def manual(zoo, tmp_path_factory):
    for name, source in NAMED.items():
        (link := zoo / "manual" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(zoo / source)
    with running_minio(tmp_path_factory.mktemp("minio")) as minio:
        minio.client.create_bucket(Bucket="bucket")
        minio.upload(zoo / "llama", "s3://bucket/model")
        with mock.patch.dict(os.environ, minio.env):
            yield


@pytest.fixture(scope="module")
def results(zoo, manual):
    web = Server(files_of(zoo))
    urls = {name: case("llama", f"{web.url}/{path}") for name, path in URLS.items()}
    halves = {f"{name} 2": case(name, **TP2) for name in MODELS}
    plan = [
        (1, {f"{name} 1": case(name) for name in MODELS} | SOURCES | STEPS | COMMANDS | urls),
        (2, halves | SPLITS | SPLIT_STEPS | ONLINE | RELOADS | DELTA),
        (2, STAGES),
    ]
    (served := zoo / "served").mkdir()
    (served / "llama.pack").hardlink_to(zoo / "llama.pack")
    with web, mounted(served, zoo / "mount"):
        return kit.compare("vllm_compare.py", plan, zoo)


@pytest.mark.parametrize("ways", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_architectures(results, zoo, name, ways):
    ranks = results[f"{name} {ways}"]
    kit.assert_same(ranks, ["loaded", "processed"])
    for rank in ranks:
        loaded, eager = kit.share(rank, zoo / name)
        assert loaded < 1 / ways + 0.15 and eager < 0.01


@pytest.mark.parametrize("name", SOURCES | URLS | STEPS | SPLIT_STEPS | COMMANDS)
def test_sources(results, name):
    kit.assert_same(results[name], ["loaded", "processed"])


def test_a_pack_is_served_under_its_own_name(results, zoo):
    assert results["pack"][0]["ours"]["name"] == str(zoo / "llama.pack")


def test_the_draft_is_another_model(results):
    assert results["draft"][0]["ours"]["loaded"] == results["shards"][0]["ours"]["loaded"]


@pytest.mark.parametrize("name", SPLITS | STAGES | ONLINE)
def test_each_rank_loads_its_own_half(results, zoo, name):
    kit.assert_same(results[name], ["loaded", "processed"])
    for rank in results[name]:
        loaded, eager = kit.share(rank, zoo / (SPLITS | STAGES | ONLINE)[name]["source"])
        assert 0.4 < loaded < 0.6 and eager < 0.01


def test_online_quantization_happened(results):
    assert any("float8" in it for it in results["online"][0]["ours"]["loaded"].values())


@pytest.mark.parametrize("name", RELOADS)
def test_reloading(results, name):
    kit.assert_same(results[name], ["loaded", "processed", "reloaded"])
    ours = results[name][0]["ours"]
    assert (ours["reloaded"] == ours["processed"]) == (name != "reload")


def test_a_delta_is_applied_in_place(results, zoo):
    kit.assert_updated_in_place(results["delta"], zoo)


def test_generated_tokens(smol):
    command = shlex.join(pages.commands("vllm serve ")[0]).replace("Qwen/Qwen3-8B", smol[1])
    reload = pages.snippet("docs/sync.md", "collective_rpc").text.replace("run/step5", smol[1])
    expected, hub, served, pack = kit.answers("vllm_generate.py", smol[0], command, smol[2], reload)
    assert pack.pop("reloaded") == expected["weights"]
    assert "Paris" in expected["text"]
    assert pack.pop("woken") == {"tokens": expected["tokens"][:1], "weights": expected["weights"]}
    assert hub == pack == expected and served == {"text": expected["text"]}


IDLE = """
import sys, ckptfs._plugins, vllm.engine.arg_utils as arguments
del arguments.EngineArgs.create_model_config
before = set(sys.modules)
ckptfs._plugins.register_vllm()
assert set(sys.modules) == before
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import get_model_loader
get_model_loader(LoadConfig())
assert "ckptfs.deferred" not in sys.modules
try:
    get_model_loader(LoadConfig(load_format="ckptfs"))
except ImportError as error:
    print(error)
"""


def test_a_version_that_does_not_fit_fails_only_if_ckptfs_is_asked_for():
    printed = kit.python("-c", "import os; os.environ['VLLM_TARGET_DEVICE'] = 'cpu'" + IDLE)
    assert "does not fit vllm 0.36.0" in printed and "create_model_config" in printed
