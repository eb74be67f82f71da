"""load_into takes what a model of transformers or PEFT wrote with save_pretrained."""

import ckptfs
import pytest
import torch
import transformers
from python.helpers import DEVICE, assert_same
from python.hf_models import ARCHITECTURES, assert_same_model, logits, shaken, tiny
from support import run

pytestmark = pytest.mark.torch


def addresses(model):
    return [it.data_ptr() for it in model.parameters()]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures(kind, tmp_path):
    saved, model = tiny(kind, 1).to(DEVICE), tiny(kind, 2).to(DEVICE)
    saved.save_pretrained(tmp_path / "saved")
    before = addresses(model)
    result = ckptfs.load_into(model, tmp_path / "saved")
    assert_same_model(model, saved)
    assert addresses(model) == before
    assert (result.missing_keys, result.unexpected_keys) == ([], [])
    assert result.report.bytes >= sum(it.nbytes for it in model.parameters())
    # Its own names must not be converted.
    ckptfs.save(saved, tmp_path / "own.pack")
    ckptfs.load_into(shaken(model, 3), tmp_path / "own.pack")
    assert_same_model(model, saved)


def test_prefixes_casts_and_compiled_models(tmp_path):
    saved = tiny("mixtral", 1)
    saved.model.save_pretrained(tmp_path / "base")
    saved.save_pretrained(tmp_path / "whole")
    run("pack", tmp_path / "whole", tmp_path / "whole.pack")
    model = tiny("mixtral", 2).float()
    with pytest.raises(KeyError, match=r"'lm_head\.weight' is missing"):
        ckptfs.load_into(model, tmp_path / "base")
    assert ckptfs.load_into(model, tmp_path / "base", strict=False).missing_keys == [
        "lm_head.weight"
    ]
    assert_same(model.model.state_dict(), saved.float().model.state_dict())
    ckptfs.load_into(shaken(model, 3).model, tmp_path / "whole", exclude="lm_head.*")
    assert_same(model.model.state_dict(), saved.model.state_dict())
    ckptfs.load_into(torch.compile(shaken(model, 4), backend="eager"), tmp_path / "whole.pack")
    assert_same(model.state_dict(), saved.state_dict())


def test_a_conversion_that_computes(tmp_path):
    from transformers.conversion_mapping import register_checkpoint_conversion_mapping as register
    from transformers.core_model_loading import Interleave, WeightConverter

    class Interleaved(transformers.LlamaForCausalLM):
        pass

    rule = WeightConverter("mlp.mixed.weight", "mlp.up_proj.weight", [Interleave(0)])
    register("Interleaved", [rule], overwrite=True)
    saved, model = (shaken(Interleaved(tiny("llama").config), seed).to(DEVICE) for seed in (1, 2))
    saved.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.mixed.weight" in ckptfs.open(tmp_path)
    ckptfs.load_into(model, tmp_path)
    assert_same_model(model, saved)
    got = ckptfs.from_pretrained(Interleaved, tmp_path, dtype=saved.dtype, device_map=DEVICE)
    assert_same_model(got, saved)


@pytest.mark.parametrize("lost", ["*.1.*experts.2.*", "*.1.*experts.2.w3*", "*.1.*.w3*"])
def test_a_lost_expert_is_refused_before_anything_is_written(lost, tmp_path):
    tiny("mixtral", 1).save_pretrained(tmp_path)
    model = tiny("mixtral", 2)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts"):
        ckptfs.load_into(model, tmp_path, exclude=lost)
    assert_same(model.state_dict(), tiny("mixtral", 2).state_dict())


def test_tied_weights_that_are_stored_with_different_values_are_refused(tmp_path):
    saved, model = tiny("t5", 1), tiny("t5", 2)
    state = {key: it.clone() for key, it in saved.state_dict().items()}
    ckptfs.save(state, tmp_path / "copies.pack")
    ckptfs.load_into(model, tmp_path / "copies.pack")
    assert_same_model(model, saved)
    state["lm_head.weight"] += 1  # as in FLAN-T5, whose config ties it all the same
    ckptfs.save(state, tmp_path / "untied.pack")
    with pytest.raises(ValueError, match=r"'lm_head\.weight'.* but the model ties them"):
        ckptfs.load_into(model, tmp_path / "untied.pack")
    ckptfs.load_into(shaken(model, 3), tmp_path / "untied.pack", exclude="lm_head.*")
    assert_same_model(model, saved)


def test_a_model_that_was_loaded_with_its_users_renaming(tmp_path):
    saved = tiny("llama", 1)
    state = {key.replace("mlp", "ffn"): it for key, it in saved.state_dict().items()}
    saved.save_pretrained(tmp_path, state_dict=state)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path, key_mapping={"ffn": "mlp"})
    ckptfs.load_into(shaken(model, 2), tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


ADAPTERS = {
    "lora": ("LoraConfig", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "dora": ("LoraConfig", {"target_modules": ["v_proj", "embed_tokens"], "use_dora": True}),
    "ia3": ("IA3Config", {"target_modules": ["k_proj"], "feedforward_modules": []}),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 3}),
}


def adapted(kind, seed, names=("default",), base="llama"):
    import peft

    def config():
        cls, options = ADAPTERS[kind]
        return getattr(peft, cls)(task_type="CAUSAL_LM", **options)

    model = peft.get_peft_model(tiny(base).float(), config(), names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    torch.manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if set(names) & set(key.split(".")):
            tensor.normal_(std=0.1)
    return model.eval()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("base", ["llama", "mixtral"])
def test_adapters(kind, base, tmp_path):
    saved, model = adapted(kind, 1, base=base), adapted(kind, 2, ["mine"], base)
    saved.save_pretrained(tmp_path)
    assert not torch.equal(logits(model), logits(saved))
    assert ckptfs.load_into(model, tmp_path).missing_keys == []
    assert_same(logits(model), logits(saved))


def test_several_adapters(tmp_path):
    saved, model = (adapted("lora", seed, ["default", "second"]) for seed in (1, 2))
    saved.save_pretrained(tmp_path)
    with pytest.raises(KeyError, match=r"lora_B\.default\.weight' is missing"):
        ckptfs.load_into(model, tmp_path, exclude="*lora_B*")
    ckptfs.load_into(model, tmp_path / "second")
    assert not torch.equal(logits(model), logits(saved))
    ckptfs.load_into(model, tmp_path)
    assert_same(model.state_dict(), saved.state_dict())
    ckptfs.save(saved, tmp_path / "all.pack")
    ckptfs.load_into(shaken(model, 3), tmp_path / "all.pack")
    assert_same(model.state_dict(), saved.state_dict())


def test_an_adapter_that_transformers_holds(tmp_path):
    import peft

    saved, model = tiny("llama"), tiny("llama")
    for seed, it in enumerate([saved, model]):
        torch.manual_seed(seed)
        it.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    saved.save_pretrained(tmp_path)
    ckptfs.load_into(model, tmp_path)
    assert_same(model.state_dict(), saved.state_dict())


def test_an_adapter_of_a_model_with_loading_code(tmp_path):
    saved, model = adapted("ia3", 1), adapted("ia3", 2)
    model.register_load_state_dict_post_hook(lambda *_: None)
    saved.save_pretrained(tmp_path)
    assert ckptfs.load_into(model, tmp_path).missing_keys == []
    assert_same(model.state_dict(), saved.state_dict())
