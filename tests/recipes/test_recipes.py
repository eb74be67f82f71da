"""Trainers' checkpoints as Hugging Face models, beside the trainers' own logits and converters."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import refusal, run

FIXTURES = Path(__file__).parent / "fixtures"
CASES = sorted(path.name for path in FIXTURES.iterdir())
CONVERTED = [name for name in CASES if name.startswith("titan")]


def source_of(case):
    return FIXTURES / case / "step-1", f"--assets={FIXTURES / case / 'assets'}"


def exported(out, source, *flags):
    run("export", source, out, *flags)
    return load_file(out / "model.safetensors")


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(found[name], array, name, strict=True)


def with_config(tmp_path, case, **changes):
    config = json.loads((FIXTURES / case / "assets/config.json").read_text())
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/config.json").write_text(json.dumps(config | changes))
    return FIXTURES / case / "step-1", tmp_path / "out", f"--assets={tmp_path / 'assets'}"


def assert_gives_the_trainers_logits(model, case):
    import torch

    saved = load_file(FIXTURES / case / "logits.safetensors")
    with torch.no_grad():
        logits = model(torch.from_numpy(saved["tokens"])[None]).logits[0]
    np.testing.assert_allclose(logits, saved["logits"], atol=2e-5)


@pytest.mark.torch
@pytest.mark.parametrize("case", CASES)
def test_an_export_gives_the_trainers_logits(tmp_path, case):
    from transformers import AutoModelForCausalLM

    exported(tmp_path / "out", *source_of(case))
    model, info = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(info.values())
    assert_gives_the_trainers_logits(model, case)


@pytest.mark.parametrize("case", CONVERTED)
def test_an_export_is_what_the_trainers_converter_makes(tmp_path, case):
    wanted = load_file(FIXTURES / case / "expected.safetensors")
    wanted.setdefault("lm_head.weight", wanted["model.embed_tokens.weight"])
    assert_same(exported(tmp_path / "out", *source_of(case)), wanted)


@pytest.mark.parametrize("case", CASES)
def test_every_way_gives_the_same_model(tmp_path, mount, case):
    source, assets = source_of(case)
    wanted = exported(tmp_path / "direct", source, assets)
    run("pack", source, tmp_path / "stored.pack", assets)
    run("pack", source, tmp_path / "model.pack", assets, "--recipe=auto")
    plain, cooked = mount(source, assets[2:]), mount(source, assets[2:], "recipe=auto")
    for number, it in enumerate([tmp_path / "stored.pack", tmp_path / "model.pack", plain, cooked]):
        assert_same(exported(tmp_path / str(number), it), wanted)
    for point in plain, cooked:
        assert_same(load_file(point / "safetensors/model.safetensors"), wanted)
    assert {file.name for file in (cooked / "tensors").iterdir()} == wanted.keys()
    assert not (plain / "tensors/model.norm.weight").exists()
    run("diff", source, tmp_path / "direct", assets, "--recipe=auto")


@pytest.mark.parametrize("case", ["titan05-llama", "megatron015-qwen3-tied-interleaved"])
def test_any_box_of_a_derived_tensor(tmp_path, case):
    source, assets = source_of(case)
    model, draw = exported(tmp_path / "out", source, assets), random.Random(case)
    for name in 2 * [name for name in model if ".1." in name]:
        box = [slice(*sorted(draw.sample(range(n + 1), 2))) for n in model[name].shape]
        text = ",".join(f"{it.start}:{it.stop}" for it in box)
        data = run("cat", source, name, text, assets, "--recipe=auto").stdout
        assert data == model[name][tuple(box)].tobytes(), (name, text)


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("titan05-llama", {"model_type": "gemma"}, "'gemma'; left over are 'tok_embeddings"),
        ("titan05-llama", {"num_hidden_layers": 1}, "left over are 'layers.1."),
        ("titan05-llama", {"num_hidden_layers": 3}, "nothing in it makes 'model.layers.2."),
        (
            "titan05-llama",
            {"num_key_value_heads": 4},
            "[32, 16], but config.json makes it [48, 16]",
        ),
        ("titan05-llama", {"num_key_value_heads": 3}, "unequal groups"),
        ("titan05-llama", {"hidden_size": "16"}, "hidden_size is not a whole number"),
        ("titan05-llama", {"attention_bias": True}, "attention_bias"),
        ("titan02-llama", {"tie_word_embeddings": True}, "'output.weight' differs from 'tok_emb"),
        ("titan05-qwen3-moe", {"tie_word_embeddings": True}, "'lm_head.weight' differs from"),
        ("titan05-qwen3-tied", {"model_type": "llama"}, "left over are 'layers.0.attention.q_norm"),
        ("titan02-qwen3-moe", {"num_local_experts": 2, "num_experts": 2}, "makes it [2, 16]"),
        ("megatron021-llama-tp2", {"tie_word_embeddings": True}, "left over are 'output_layer"),
        ("megatron021-llama-tp2", {"vocab_size": 37}, "makes it [37, 16]"),
        # These shapes fit, and only the saved arguments show that the heads do not.
        (
            "megatron021-llama-tp2",
            {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8},
            "trained with num_attention_heads 4, but config.json has 2",
        ),
        ("megatron015-qwen3-tied-interleaved", {"tie_word_embeddings": False}, "'lm_head.weight'"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, case, changes, cause):
    message = refusal("export", *with_config(tmp_path, case, **changes))
    assert cause in message and "recipe=none" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("row", [None, 0, -1])
@pytest.mark.parametrize("form", ["saved", "saved.pack", "delta.pack", "mount"])
def test_a_tied_head_must_be_the_embedding(tmp_path, mount, form, row):
    source, assets = source_of("titan05-qwen3-tied")
    stored = exported(tmp_path / "stored", source, "--recipe=none")
    stored["lm_head.weight"] = stored["tok_embeddings.weight"].copy()
    if row is not None:
        stored["lm_head.weight"][row, -1] += 1
    save_file(stored, tmp_path / "saved")
    run("pack", tmp_path / "saved", tmp_path / "saved.pack")
    save_file({name: it * 2 for name, it in stored.items()}, tmp_path / "later")
    run("pack", tmp_path / "later", tmp_path / "delta.pack", "--base", tmp_path / "saved.pack")
    given = mount(tmp_path / "saved") if form == "mount" else tmp_path / form
    done = run("ls", given, assets, "--recipe=auto", status=0 if row is None else 2)
    assert (b"config.json has tie_word_embeddings" in done.stderr) == (row is not None)


# What Megatron's command line saves for the fixture's model.
ARGUMENTS = {
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "position_embedding_type": "rope",
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "rotary_seq_len_interpolation_factor": None,
    "no_rope_freq": None,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-5,
    "swiglu": True,
    "squared_relu": False,
    "moe_router_topk": 2,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SCALED, INTERPOLATED = {"use_rope_scaling": True}, {"rotary_seq_len_interpolation_factor": 2}


@pytest.mark.torch
@pytest.mark.parametrize(
    ("trained", "changes", "cause"),
    [
        ({}, {}, None),
        ({"rotary_base": 1000000}, {}, "rotary_base 1000000, but config.json has 10000"),
        ({"rotary_percent": 0.5}, {}, "rotary_percent 0.5, but"),
        (SCALED, {"rope_parameters": LLAMA3}, None),
        (SCALED, {"rope_scaling": LLAMA3}, None),
        (SCALED, {}, "rope_type 'llama3', but config.json has 'default'"),
        ({}, {"rope_scaling": LLAMA3}, "rope_type 'default', but config.json has 'llama3'"),
        (SCALED, {"rope_scaling": LLAMA3 | {"factor": 32}}, "factor 8, but config.json has 32"),
        (SCALED, {"rope_scaling": LLAMA3 | {"high_freq_factor": 2}}, "high_freq_factor 4, but"),
        (INTERPOLATED, {"rope_scaling": {"type": "linear", "factor": 2.0}}, None),
        (INTERPOLATED, {"rope_scaling": {"type": "linear", "factor": 4.0}}, "factor 2, but"),
        ({"position_embedding_type": "none"}, {}, "rope_type 'none'"),
        ({"no_rope_freq": 4}, {}, "no_rope_freq"),
        ({}, {"rms_norm_eps": 1e-6}, "norm_epsilon 1e-05, but config.json has 1e-06"),
        ({"layernorm_epsilon": 1e-6}, {}, "layernorm_epsilon 1e-06, but"),
        ({}, {"hidden_act": "swish"}, None),
        ({}, {"hidden_act": "gelu"}, "activation 'silu', but config.json has 'gelu'"),
        ({"swiglu": False, "quick_geglu": True}, {}, "activation 'quick_gelu', but"),
        ({"moe_router_topk": 1}, {}, "moe_router_topk 1, but config.json has 2"),
        ({"moe_router_pre_softmax": True}, {}, "norm_topk_prob is true"),
        ({"moe_router_pre_softmax": True}, {"norm_topk_prob": False}, None),
        ({"moe_router_score_function": "sigmoid"}, {}, "'sigmoid', but"),
    ],
)
def test_megatrons_saved_settings_must_be_the_configs(tmp_path, trained, changes, cause):
    import torch

    source, _, assets = with_config(tmp_path, "megatron015-qwen3-moe", **changes)
    step = shutil.copytree(source, tmp_path / "step")
    common = torch.load(source / "common.pt", weights_only=False)
    vars(common["args"]).update(ARGUMENTS | trained)
    torch.save(common, step / "common.pt")
    done = run("ls", step, assets, "--recipe=auto", status=2 if cause else 0)
    assert cause in done.stderr.decode() if cause else b"lm_head.weight" in done.stdout


@pytest.mark.parametrize("option", ["--select=*weight", "--exclude=common*", "--rename=^common=c"])
def test_megatrons_arguments_count_though_the_options_hide_them(tmp_path, option):
    source, assets = source_of("megatron015-qwen3-tied-interleaved")
    wanted = exported(tmp_path / "all", source, assets)
    assert_same(exported(tmp_path / "out", source, assets, option), wanted)


@pytest.mark.parametrize("case", ["megatron015-qwen3-tied-interleaved", "megatron021-llama-tp2"])
def test_a_copy_that_lost_megatrons_arguments_is_not_guessed_at(tmp_path, mount, case):
    source, assets = source_of(case)
    wanted = exported(tmp_path / "all", source, assets)
    run("pack", source, tmp_path / "weights.pack", assets, "--select=*weight")
    exported(tmp_path / "stored", source, assets, "--recipe=none")
    point = mount(source, assets[2:], "select=*weight")
    assert_same(load_file(point / "safetensors/model.safetensors"), wanted)
    for copy in tmp_path / "weights.pack", tmp_path / "stored", point:
        message = refusal("export", copy, tmp_path / "out")
        assert "lost the trainer's settings" in message and "recipe=megatron" in message
    if "interleaved" not in case:
        named = exported(tmp_path / "out", tmp_path / "weights.pack", "--recipe=megatron")
        assert_same(named, wanted)


def test_without_a_config_only_the_stored_names_are_given(tmp_path, mount):
    source = shutil.copytree(FIXTURES / "titan02-llama/step-1", tmp_path / "run/step-1")
    assert "no config.json" in refusal("export", source, tmp_path / "out")
    assert "output.weight" in exported(tmp_path / "out", source, "--recipe=none")
    point = mount(source)
    assert (point / "tensors/output.weight").stat().st_size == 30 * 16 * 4
    (note,) = (point / "safetensors").iterdir()
    assert "no config.json" in note.read_text()


def test_a_tensor_that_the_model_has_no_place_for_is_refused_until_it_is_excluded(tmp_path):
    source, assets = source_of("titan02-qwen3-moe")
    stored = exported(tmp_path / "stored", source, "--recipe=none")
    save_file(stored | {"layers.0.moe.expert_bias": np.ones(3, "f4")}, tmp_path / "biased")
    assert "'layers.0.moe.expert_bias'" in refusal(
        "ls", tmp_path / "biased", assets, "--recipe=auto"
    )
    found = exported(tmp_path / "out", tmp_path / "biased", assets, "--exclude=*expert_bias")
    assert_same(found, load_file(FIXTURES / "titan02-qwen3-moe/expected.safetensors"))


def test_a_cast_reaches_derived_tensors(tmp_path):
    wanted = load_file(FIXTURES / "titan05-llama/expected.safetensors")
    found = exported(tmp_path / "out", *source_of("titan05-llama"), "--dtype=f16")
    assert_same(found, {name: array.astype("f2") for name, array in wanted.items()})


def test_an_unknown_recipe_is_refused_with_the_known_ones():
    assert "torchtitan, megatron" in refusal("ls", *source_of("titan05-llama"), "--recipe=titan")


@pytest.mark.torch
@pytest.mark.parametrize("case", ["titan05-llama", "megatron021-qwen3-moe-mixed"])
@pytest.mark.parametrize("mounted", [False, True])
def test_from_pretrained_takes_a_step_as_it_lies(tmp_path, mount, case, mounted):
    import ckptfs
    from transformers import AutoModelForCausalLM

    shutil.copytree(FIXTURES / case / "assets", tmp_path / "run")
    step = shutil.copytree(FIXTURES / case / "step-1", tmp_path / "run/step-1")
    model = ckptfs.from_pretrained(AutoModelForCausalLM, mount(step) if mounted else step)
    assert_gives_the_trainers_logits(model, case)


@pytest.mark.torch
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcps_reader_gives_derived_tensors():
    import ckptfs.dcp
    import torch
    import torch.distributed.checkpoint as dcp

    case = FIXTURES / "titan05-llama"
    wanted = load_file(case / "expected.safetensors")
    state = {name: torch.zeros(it.shape) for name, it in wanted.items()}
    reader = ckptfs.dcp.Reader(case / "step-1", recipe="auto", assets=case / "assets")
    dcp.load(state, storage_reader=reader, no_dist=True)
    assert_same({name: it.numpy() for name, it in state.items()}, wanted)
