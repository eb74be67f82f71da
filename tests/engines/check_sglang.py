"""The real SGLang, on a CPU: with --load-format ckptfs it must hold and say the same."""

import shlex

import pytest
from engines import kit, models
from engines.kit import case, step
from support import run

from docs import pages

# SGLang has no such model, or cannot build it without its kernels.
LEFT_OUT = ("neox", "mamba2")
MODELS = [name for name in (*models.PLAIN, *models.QUANTIZED) if name not in LEFT_OUT]
DRAFT = "speculative_draft_model_path"
TP2 = {"tp_size": 2}

SOURCES = {
    "shards": case("llama-later"),
    "torch.save": case("llama-bin"),
    "DCP": case("llama", "llama-dcp"),
    "pack": case("llama", "llama.pack"),
    "options": case("llama") | {"ours": {"model_loader_extra_config": '{"io": "direct"}'}},
    "torchtitan": step("titan05-llama"),
    "torchtitan MoE": step("titan05-qwen3-moe"),
    "ZeRO-3": case("zero3", "zero3-step"),
    "draft": case("llama", speculative_algorithm="STANDALONE", **{DRAFT: "llama-later"})
    | {"ours": {DRAFT: "llama-later.pack"}},
}
# As torch.compile names a layer.
COMPILED = {"model_loader_extra_config": {"rename": r"layers\.1\.=layers.1._orig_mod."}}
OTHERS = {
    "reload": case("llama", reload="llama-later") | {"ours": {"reload": "llama-later.pack"}},
    "misnamed": case("llama") | {"ours": {"source": "llama.pack", **COMPILED}},
    "incomplete": case("llama")
    | {"ours": {"source": "llama.pack", "model_loader_extra_config": {"exclude": "*.1.mlp.*"}}},
}
SPLITS = {
    "experts": case("qwen3-moe", "qwen3-moe.pack", ep_size=2, **TP2),
    "stages": case("llama", pp_size=2),
}


@pytest.fixture(scope="module")
def results(zoo):
    for name in MODELS:
        run("pack", zoo / name, zoo / f"{name}.plain")
    packs = {f"{name} 2": case(name, f"{name}.plain", **TP2) for name in MODELS}
    plan = [
        (1, {f"{name} 1": case(name) for name in MODELS} | SOURCES | OTHERS),
        (2, packs | {"delta": kit.delta(**TP2)}),
        *((2, {name: split}) for name, split in SPLITS.items()),
    ]
    return kit.compare("sglang_compare.py", plan, zoo)


@pytest.mark.parametrize("ways", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_architectures(results, zoo, name, ways):
    ranks = results[f"{name} {ways}"]
    kit.assert_same(ranks, ["loaded", "processed"][: 1 + ("+" not in name)])
    for rank in ranks:
        loaded, eager = kit.share(rank, zoo / name)
        twice = 0.13 * (name == "whisper")  # its embedding is loaded into the head as well
        assert loaded < 1 / ways + 0.1 + twice and eager < 0.01


@pytest.mark.parametrize("name", SOURCES)
def test_sources(results, name):
    kit.assert_same(results[name], ["loaded", "processed"])


def test_the_draft_is_another_model(results):
    assert results["draft"][0]["ours"]["loaded"] == results["shards"][0]["ours"]["loaded"]


@pytest.mark.parametrize("name", SPLITS)
def test_each_rank_loads_its_own_half(results, zoo, name):
    kit.assert_same(results[name], ["loaded"])
    for rank in results[name]:
        assert 0.4 < kit.share(rank, zoo / SPLITS[name]["source"])[0] < 0.65


def test_reloading(results):
    kit.assert_same(results["reload"], ["loaded", "processed", "reloaded"])
    ours = results["reload"][0]["ours"]
    assert ours["reloaded"] != ours["processed"]


def test_a_source_that_leaves_a_matrix_unloaded_is_refused(results):
    for name in "incomplete", "misnamed":
        assert "no stored tensor for 'model.layers.1.mlp" in results[name][0]["error"]


def test_a_delta_is_applied_in_place(results, zoo):
    kit.assert_updated_in_place(results["delta"], zoo)


def test_generated_tokens(smol, monkeypatch):
    hub, dcp, pack = smol
    (command,) = map(shlex.join, pages.commands("sglang serve "))
    update = pages.snippet("docs/sync.md", "update_weights_from_disk").text
    expected = kit.answers("sglang_generate.py", f"sglang serve --model-path {hub}")
    assert "Paris" in expected[0]
    ours = command.replace("Qwen/Qwen3-8B", pack), update.replace("run/step5", hub)
    assert kit.answers("sglang_generate.py", *ours) == expected * 2
    monkeypatch.setenv("CKPTFS", "1")
    assert kit.answers("sglang_generate.py", f"sglang serve --model-path {dcp}") == expected
