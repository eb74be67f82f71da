"""DeepSpeed's checkpoints, beside its own consolidated weights, moments and logits."""

import json
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support import refusal, run

FIXTURES = Path(__file__).parent / "fixtures"
CASES = sorted(path.parent.name for path in FIXTURES.glob("*/expected.safetensors"))
LLAMAS = sorted(path.parent.name for path in FIXTURES.glob("*/logits.safetensors"))
TRAINED = sorted(path.parent.name for path in FIXTURES.glob("*/expected_optim.safetensors"))
TRAINER = FIXTURES / "trainer-z3-w2/run/checkpoint-2"


def source_of(case):
    return TRAINER if case.startswith("trainer") else FIXTURES / case / "run"


def copy_of(case, tmp_path):
    (step,) = shutil.copytree(source_of(case), tmp_path / "run").glob("global_step*")
    return step


def exported(out, source, *flags):
    run("export", source, out, "--dtype=f32", *flags)
    return load_file(out / "model.safetensors")


def expected(case, name="expected"):
    """BF16 is widened by its bits, as NumPy has no such type."""
    import safetensors

    types = {"F32": "f4", "I64": "i8", "BF16": "u2"}
    arrays = {}
    for key, it in safetensors.deserialize((FIXTURES / case / f"{name}.safetensors").read_bytes()):
        array = np.frombuffer(it["data"], types[it["dtype"]]).reshape(it["shape"])
        arrays[key] = (array.astype("u4") << 16).view("f4") if it["dtype"] == "BF16" else array
    if "order" in arrays:  # zero_to_fp32 of 0.16 makes floats even of this buffer's integers
        arrays["order"] = arrays["order"].astype("i8")
    return arrays


def assert_same(found, wanted):
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(found[name], array, name, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_that_deepspeed_consolidates(tmp_path, case):
    assert_same(exported(tmp_path / "out", source_of(case)), expected(case))
    assert b"FAILED" not in run("verify", source_of(case)).stdout


@pytest.mark.parametrize("case", TRAINED)
def test_the_moments_are_those_that_the_live_engine_gathered(tmp_path, case):
    flags = "--select=optimizer.*", "--strip=optimizer."
    found = exported(tmp_path / "out", source_of(case), *flags)
    found = {name: it for name, it in found.items() if not name.endswith(".step")}
    assert_same(found, expected(case, "expected_optim"))


@pytest.mark.torch
@pytest.mark.parametrize("case", LLAMAS)
def test_from_pretrained_gives_the_engines_logits(case):
    import ckptfs
    import torch
    from transformers import AutoModelForCausalLM

    model, info = ckptfs.from_pretrained(
        AutoModelForCausalLM, source_of(case), output_loading_info=True
    )
    assert not any(info.values())
    saved = expected(case, "logits")
    with torch.no_grad():
        logits = model(torch.tensor(saved["tokens"])[None]).logits[0].float()
    is_bf16 = ckptfs.open(source_of(case)).value("ds_config.bf16.enabled")
    np.testing.assert_allclose(logits, saved["logits"], atol=0.06 if is_bf16 else 2e-5)


@pytest.mark.torch
@pytest.mark.parametrize("mounted", [False, True])
def test_from_pretrained_takes_a_trainers_step(mount, mounted):
    import ckptfs
    import torch
    from transformers import AutoModelForCausalLM

    source = mount(TRAINER.parent) / TRAINER.name if mounted else TRAINER
    model = ckptfs.from_pretrained(AutoModelForCausalLM, source, dtype=torch.float32)
    found = {name: it.numpy() for name, it in model.state_dict().items()}
    assert_same(found, expected("trainer-z3-w2"))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("case", ["z2-w5-round-robin", "z3-w3-universal", "trainer-z3-w2"])
def test_every_way_gives_the_same_model(tmp_path, mount, case):
    (step,) = source_of(case).glob("global_step*")
    run("pack", source_of(case), tmp_path / "step.pack")
    point = mount(source_of(case))
    point = point if case.startswith("trainer") else point / step.name
    for number, source in enumerate([step, tmp_path / "step.pack", point]):
        assert_same(exported(tmp_path / str(number), source), expected(case))
    assert_same(load_file(point / "safetensors/model.safetensors"), expected(case))


@pytest.mark.parametrize("case", ["z2-w5-round-robin", "z3-w5-subgroups"])
def test_any_box_of_a_parameter(case):
    draw = random.Random(case)
    for name, array in expected(case).items():
        box = [slice(*sorted(draw.sample(range(n + 1), 2))) for n in array.shape]
        text = ",".join(f"{it.start}:{it.stop}" for it in box)
        data = run("cat", source_of(case), f"module.{name}", text).stdout
        assert data == array[tuple(box)].tobytes(), (name, text)


@pytest.mark.torch
def test_the_rest_of_the_state_is_there():
    import ckptfs

    with ckptfs.open(source_of("z3-w5-subgroups")) as step:
        assert step.format == "deepspeed"
        assert [step.value(name) for name in ("global_steps", "epoch")] == [3, 1]
        assert step.value("optimizer.param_groups.1.lr") == 0.05
        assert step["optimizer.model.norm.weight.step"].numpy() == 3
        assert "optimizer.model.layers.0.mlp.up_proj.weight.exp_avg" not in step


@pytest.mark.torch
def test_it_loads_as_the_nested_dict_that_its_names_show():
    import ckptfs

    state = {"module": {}, "optimizer": {}}
    ckptfs.load_into(state, source_of("net-z3-w3-frozen"))
    assert state["module"].keys() == expected("net-z3-w3-frozen").keys()
    assert state["module"]["head.weight"].equal(state["module"]["embed.weight"])
    assert state["optimizer"]["down.bias"].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert state["optimizer"]["param_groups"][0]["lr"] == 0.01


def test_latest_chooses_the_step(tmp_path):
    step = copy_of("z2-w5-round-robin", tmp_path)
    shutil.copytree(source_of("z0-w2") / "global_step3", step.with_name("global_step9"))
    assert_same(exported(tmp_path / "a", step.parent), expected("z2-w5-round-robin"))
    for i, text in enumerate(["global_step9\n", "\n global_step9 \t\r\n", "./global_step9/"]):
        step.with_name("latest").write_text(text)
        assert_same(exported(tmp_path / f"b{i}", step.parent), expected("z0-w2"))
    step.with_name("latest").write_text("../run/global_step9")
    assert "'latest'" in refusal("export", step.parent, tmp_path / "c")


@pytest.mark.parametrize(
    ("case", "lost", "cause"),
    [
        ("z2-w5-round-robin", "*rank_0_*optim*", "rank 0 is missing"),
        ("z2-w5-round-robin", "*rank_2_*optim*", "rank 2 is missing"),
        ("z2-w5-round-robin", "*rank_4_*optim*", "rank 4 is missing"),
        ("z2-w5-round-robin", "*optim*", "the model states' file opens by itself"),
        ("z2-w5-round-robin", "*model*", "rank 0 is missing"),
        ("z3-w5-subgroups", "*rank_4_*", "rank 4 is missing"),
        ("z3-w5-subgroups", "*rank_4_*model*", "rank 4 is missing"),
        ("z3-w3-universal", "*rank_2_*model*", "rank 2 is missing"),
        ("z3-w3-universal", "zero/model.norm.weight/fp32.pt", "fp32.pt: this shard is missing"),
        ("z3-w3-universal", "zero/model.norm.weight/exp_avg.pt", "avg.pt: this shard is missing"),
        ("trainer-z3-w2", "*rank_1_*", "rank 1 is missing"),
    ],
)
def test_a_missing_file_is_damage(tmp_path, case, lost, cause):
    step = copy_of(case, tmp_path)
    for path in step.glob(lost):
        path.unlink()
    assert cause in refusal("export", step.parent, tmp_path / "out")
    assert cause in run("verify", step.parent, status=1).stdout.decode()


@pytest.mark.parametrize(
    ("case", "other", "cause"),
    [
        ("z1-w1-frozen", "z2-w5-round-robin/*/*/zero_pp_rank_1_*", "mixes two saves"),
        ("z2-w5-round-robin", "z2-w3-aligned/*/*/bf16_zero_pp_rank_0_*", "mixes two saves"),
        ("z2-w5-round-robin", "z1-w1-frozen/*/*/mp_rank*", "groups of the model states"),
        ("z1-w1-frozen", "z1-w4-elastic/*/*/mp_rank*", "the model states call for"),
        ("z3-w1-sgd", "z0-w2/*/*/mp_rank*", "mixes two saves"),
    ],
)
def test_files_of_another_save_are_refused(tmp_path, case, other, cause):
    step = copy_of(case, tmp_path)
    shutil.copy(*FIXTURES.glob(other), step)
    assert cause in refusal("ls", step)


def rewrite(path, change):
    """DeepSpeed's own classes are stood in for by their names."""
    import pickle
    import types

    import torch

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            stand_in = type(name, (dict,), {"__new__": lambda cls, *_: dict.__new__(cls)})
            stand_in.__init__ = lambda *_: None
            stand_in.__reduce__ = lambda _: (str, (name,))
            return stand_in if "deepspeed" in module else super().find_class(module, name)

    module = types.SimpleNamespace(Unpickler=Unpickler, __name__="pickle")
    state = torch.load(path, pickle_module=module, weights_only=False)
    change(state)
    torch.save(state, path)


@pytest.mark.torch
def test_a_rank_of_another_step_is_refused(tmp_path):
    step = copy_of("z2-w5-round-robin", tmp_path)
    rewrite(
        *step.glob("*rank_3_*"),
        lambda it: it["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"].add_(1),
    )
    assert "rank_3_mp_rank_00_optim_states.pt: it is of another step" in refusal("ls", step)


@pytest.mark.torch
def test_a_state_that_is_not_one_for_each_value_stays_the_ranks_own(tmp_path):
    import torch

    def change(saved):
        state = saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]
        state.update(step=7, absmax=torch.arange(3.0))

    step = copy_of("z1-w1-frozen", tmp_path)
    rewrite(*step.glob("*optim*"), change)
    found = run("cat", step, "optimizer.group0.absmax@rank0").stdout
    assert found == np.arange(3, dtype="f4").tobytes()
    assert run("cat", step, "optimizer.model.norm.weight.step").stdout.strip() == b"7"


@pytest.mark.torch
def test_a_parameter_that_zero3_saved_nowhere_is_not_given_empty(tmp_path):
    step = copy_of("z3-w5-subgroups", tmp_path)
    rewrite(*step.glob("*rank_0_*model*"), lambda it: it.update(frozen_param_shapes=None))
    assert "mlp.gate_proj.weight': ZeRO-3 saved none" in refusal("export", step, tmp_path / "out")
    run("ls", step, "--exclude=*.mlp.*")


def test_a_changed_byte_is_found(tmp_path):
    step = copy_of("z3-w5-subgroups", tmp_path)
    (path,) = step.glob("*rank_1_*optim*")
    data = bytearray(path.read_bytes())
    data[data.index(expected("z3-w5-subgroups")["model.norm.weight"][2:4].tobytes())] ^= 1
    path.write_bytes(data)
    assert b"'module.model.norm.weight'" in run("verify", step, status=1).stdout
    assert path.name in refusal("export", step, tmp_path / "out")


def test_zero3s_model_states_alone_are_no_model(tmp_path):
    (file,) = TRAINER.glob("*/zero_pp_rank_0*")
    renamed = shutil.copy(file, tmp_path / "model.pt")
    for source in [file], [renamed], [file, "--select=module.*", "--strip=module."]:
        assert "name the step's folder" in refusal("export", *source, tmp_path / "out")
    assert json.loads(run("ls", "--json", file).stdout)["format"] == "torch"


@pytest.mark.parametrize(
    ("kind", "named"),
    [("moe", "MoE"), ("pipeline", "pipeline-parallel"), ("tensor-parallel", "tensor-parallel")],
)
def test_other_kinds_of_save_are_refused_by_name(tmp_path, kind, named):
    step = copy_of(f"refused-{kind}", tmp_path)
    assert named in refusal("export", step.parent, tmp_path / "out")
    run("verify", step)
    # So does what is left once the files that show it are gone.
    subprocess.run("rm -f layer_* *mp_rank_01*", shell=True, cwd=step, check=True)
    assert named in refusal("export", step.parent, tmp_path / "out")
