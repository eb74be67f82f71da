"""ckptfs.from_pretrained gives what the real transformers and diffusers give."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ckptfs
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from python.helpers import DEVICE, assert_same, python
from python.hf_models import (
    ARCHITECTURES,
    VISION,
    assert_same_model,
    assert_same_weights,
    auto_class,
    logits,
    quantize_to_fp8,
    tiny,
    tiny_pipeline,
)
from support import run
from transformers import AutoModelForCausalLM as Causal

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def save(tmp_path):
    def save(kind, **options):
        tiny(kind).save_pretrained(tmp_path / kind, **options)
        return tmp_path / kind

    return save


def packed(folder, *options):
    run("pack", folder, folder.with_suffix(".pack"), *options)
    return folder.with_suffix(".pack")


def ours(cls, source, **kwargs):
    """The library must not have read any weights by itself."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.modeling_utils.safe_open", None)
        patch.setattr("safetensors.safe_open", None)
        return ckptfs.from_pretrained(cls, source, **kwargs)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures(kind, save, tmp_path):
    cls, folder = auto_class(kind), save(kind, max_shard_size="20KB")
    want = cls.from_pretrained(folder, device_map=DEVICE)
    got = ours(cls, folder, device_map=DEVICE)
    assert_same_model(got, want)
    got.save_pretrained(tmp_path / "again")  # by the conversions that the load has noted
    run("diff", folder, tmp_path / "again")
    cast = {"dtype": torch.float16, "device_map": DEVICE}
    got = ours(type(want), packed(folder, "--compress"), **cast)
    assert_same_weights(got, cls.from_pretrained(folder, **cast))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fp8(kind, save):
    quantize_to_fp8(folder := save(kind))
    want = Causal.from_pretrained(folder, device_map=DEVICE)
    for source in folder, packed(folder):
        assert_same_weights(ours(Causal, source, device_map=DEVICE), want)


def test_variant_subfolder_and_pickles(tmp_path):
    for variant, seed in (None, 1), ("ema", 2):
        tiny("llama", seed).save_pretrained(tmp_path / "sub", variant=variant)
    torch.save(tiny("llama", 3).state_dict(), tmp_path / "sub/pytorch_model.bin")
    for kwargs, seed in ({}, 1), ({"variant": "ema"}, 2), ({"use_safetensors": False}, 3):
        got = ours(Causal, tmp_path, subfolder="sub", **kwargs)
        assert_same(got.state_dict(), tiny("llama", seed).state_dict())
    dcp.save(tiny("llama", 4).state_dict(), checkpoint_id=tmp_path / "sub/step")
    got = ours(Causal, tmp_path, subfolder="sub/step")
    assert_same(got.state_dict(), tiny("llama", 4).state_dict())
    with pytest.raises(ValueError, match="no variant 'ema'"):
        ours(Causal, tmp_path / "sub/step", variant="ema")


def test_dtype_comes_from_the_weights_if_the_config_has_none(save):
    folder = save("llama")
    config = transformers.AutoConfig.from_pretrained(folder, dtype=None)
    config.dtype = None
    with ckptfs.open(packed(folder)) as checkpoint:
        assert ours(Causal, checkpoint, config=config).dtype == torch.bfloat16
        assert checkpoint["lm_head.weight"].torch().any()  # it is still open


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_offloading_to_disk(kind, save, tmp_path):
    folder = save(kind)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm"], DEVICE)
    places |= {"model.rotary_emb": DEVICE, "model.layers.1": "disk", "lm_head": "cpu"}
    want = logits(Causal.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "0"))
    for source in folder, packed(folder):
        offload = tmp_path / f"{source.name}-offloaded"
        got = ckptfs.from_pretrained(Causal, source, device_map=places, offload_folder=offload)
        assert got.model.layers[1].input_layernorm.weight.is_meta
        assert_same(logits(got), want)


def test_names_that_do_not_match_are_refused(save, tmp_path):
    folder, model = save("mixtral"), tiny("mixtral")
    state = {"app": {"_orig_mod": model.state_dict()}, "step": 7}
    dcp.save(state, checkpoint_id=folder / "step")
    with pytest.raises(KeyError, match=r"step: MixtralForCausalLM needs 'lm_head.*It has 'app\."):
        ours(Causal, folder / "step")
    assert_same(ours(Causal, folder / "step", strip="app.").state_dict(), model.state_dict())
    for lost in (
        "*layers.1.input_layernorm*",
        "model.norm*",
        "lm_head*",
        "*embed*",
        "*.1.block_sparse_moe.experts*",
    ):
        with pytest.raises(KeyError, match="needs"):
            ours(Causal, folder, exclude=lost)
    _, info = ours(Causal, folder, exclude="lm_head*", strict=False, output_loading_info=True)
    assert list(info["missing_keys"]) == ["lm_head.weight"]
    ckptfs.save(model, tmp_path / "bare.pack")
    with pytest.raises(ValueError, match=r"assets of .*bare\.pack: none"):
        ours(Causal, tmp_path / "bare.pack")
    assert_same(
        ours(Causal, tmp_path / "bare.pack", assets=folder).state_dict(), model.state_dict()
    )


def test_a_mistyped_path_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        ours(Causal, tmp_path / "absent.pack")


def test_an_error_says_what_the_source_was_taken_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ckptfs.save(tiny("llama"), "run/step1.pack")
    ckptfs.save(tiny("llama"), "run/step2.pack")
    with pytest.raises(OSError, match=r"no file or folder 'run/step3\.pack'"):
        ours(Causal, "run/step3.pack", local_files_only=True)
    with pytest.raises(ValueError, match=r"no weights in .*run: not a checkpoint"):
        ours(Causal, "run")


def test_a_model_in_place_of_the_class_or_the_source():
    with pytest.raises(TypeError, match=r"give a class .* not a LlamaForCausalLM"):
        ours(tiny("llama"), "model.pack")
    with pytest.raises(TypeError, match="not a LlamaForCausalLM: load_into"):
        ours(Causal, tiny("llama"))


def test_a_convolution_outside_the_layers_is_needed(save):
    with pytest.raises(KeyError, match=r"needs 'vit\.embeddings\.patch_embeddings\.projection"):
        ours(auto_class("vit"), save("vit"), exclude="*patch_embeddings*")


def test_a_pooler_and_a_mask_token_may_be_new(tmp_path):
    config = transformers.BeitConfig(**VISION)
    transformers.BeitModel(config, add_pooling_layer=False).save_pretrained(tmp_path)
    _, info = ours(transformers.BeitModel, tmp_path, use_mask_token=True, output_loading_info=True)
    assert {"pooler.layernorm.weight", "embeddings.mask_token"} <= set(info["missing_keys"])


def test_a_new_head_starts_as_it_does_in_the_library(save):
    cls, folder = transformers.AutoModelForSequenceClassification, save("bert")
    pack = packed(folder)
    torch.manual_seed(5)
    want = cls.from_pretrained(folder, num_labels=3)
    torch.manual_seed(5)
    assert_same_model(ours(cls, pack, num_labels=3), want)


def test_damage_is_an_error(save):
    pack = packed(save("mixtral"))
    with ckptfs.open(pack) as checkpoint:
        weight = checkpoint["model.layers.1.block_sparse_moe.experts.2.w1.weight"].tobytes()
    pack.write_bytes(pack.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(OSError, match="checksum"):
        ours(Causal, pack)


def test_an_adapter_brings_its_base_model(save, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(Causal.from_pretrained(save("llama")), config).save_pretrained(
        tmp_path / "a"
    )
    want = Causal.from_pretrained(tmp_path / "a")
    for source in tmp_path / "a", packed(tmp_path / "a"):
        assert_same_model(ours(Causal, source), want)
    with pytest.raises(ValueError, match="Only a class of transformers or diffusers"):
        ours(peft.AutoPeftModelForCausalLM, tmp_path / "a.pack")


def test_other_threads_and_later_calls_are_left_alone(save):
    folder, pack = save("llama"), packed(save("mixtral"))
    modules = [transformers.modeling_utils, transformers.core_model_loading]
    owners = [*modules, transformers.PreTrainedModel, modules[1].WeightTransform]
    before, environment = [dict(vars(it)) for it in owners], dict(os.environ)
    meanwhile, done = [], threading.Event()

    def load_both():
        meanwhile.extend([Causal.from_pretrained(folder), ckptfs.from_pretrained(Causal, pack)])

    def interrupt(module, name, parameter):
        if not parameter.is_meta and not done.is_set():
            done.set()
            with ThreadPoolExecutor() as pool:
                pool.submit(load_both).result()

    with torch.nn.modules.module.register_module_parameter_registration_hook(interrupt):
        # Had the other thread been given this option, it would have lacked its head.
        got = ckptfs.from_pretrained(Causal, folder, exclude="lm_head*", strict=False)
    assert_same(got.model.state_dict(), tiny("llama").model.state_dict())
    assert_same(
        [it.state_dict() for it in meanwhile],
        [tiny(it).state_dict() for it in ("llama", "mixtral")],
    )
    assert [dict(vars(it)) for it in owners] == before
    assert os.environ == environment


def test_a_version_that_does_not_fit_is_named(save, monkeypatch):
    folder = save("llama")
    monkeypatch.setattr("transformers.core_model_loading.spawn_materialize", lambda other: None)
    with pytest.raises(ImportError, match=f"transformers {transformers.__version__}.*spawn_mat"):
        ckptfs.from_pretrained(Causal, folder)


def test_the_folder_of_assets_is_private_and_mended(save):
    pack, cls = packed(save("llama")), transformers.AutoConfig
    with ThreadPoolExecutor(4) as pool:
        configs = pool.map(ckptfs.from_pretrained, [cls] * 8, [pack] * 8)
    (folder,) = {Path(config.name_or_path) for config in configs}
    assert folder.parent.stat().st_mode & 0o777 == 0o700
    (folder / "config.json").write_text("{}")
    assert ckptfs.from_pretrained(cls, pack).model_type == "llama"
    folder.parent.chmod(0o777)
    with pytest.raises(PermissionError, match="for this user alone"):
        ckptfs.from_pretrained(cls, pack)


@pytest.mark.slow
def test_tensor_parallel(save, tmp_path):
    for kind in "llama", "qwen3_moe":
        packed(save(kind))
    assert python(Path(__file__).with_name("hf_job.py"), tmp_path).split() == ["0", "0"]


@pytest.mark.slow
def test_a_published_model_generates_the_same_from_every_source(tmp_path, mount):
    def answer(model, tokenizer):
        prompt = tokenizer("The capital of France is", return_tensors="pt")
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=4, do_sample=False)[0])

    model = Causal.from_pretrained(SMOL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    want, folder = answer(model, tokenizer), tmp_path / "run"
    assert "Paris" in want
    dcp.save({"model": model.bfloat16().state_dict(), "step": 1}, checkpoint_id=folder / "step1")
    for part in model.config, model.generation_config, tokenizer:
        part.save_pretrained(folder)
    pack = packed(folder / "step1", "--strip", "model.").rename(tmp_path / "smol.pack")
    for source in SMOL, folder / "step1", pack, mount(pack):
        got = ours(Causal, source, dtype=torch.float32)
        assert answer(got, ckptfs.from_pretrained(transformers.AutoTokenizer, source)) == want
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """Its variant has other weights, in shards."""
    folder, made = tmp_path_factory.mktemp("diffusers") / "pipeline", tiny_pipeline()
    made.save_pretrained(folder)
    made.to(torch.float16).save_pretrained(folder, variant="fp16", max_shard_size="20KB")
    return folder


PIPELINE = dict.fromkeys(["tokenizer", "safety_checker", "feature_extractor"])
PIPELINE["dtype"] = torch.float32


def assert_same_pipeline(got, want):
    def image(pipeline):
        prompt = pipeline.text_encoder(torch.tensor([[1, 5, 2]], device=pipeline.device))[0]
        options = {"guidance_scale": 1, "num_inference_steps": 2, "output_type": "pt"}
        return pipeline(prompt_embeds=prompt.detach(), generator=torch.manual_seed(0), **options)[0]

    for part in "unet", "vae", "text_encoder":
        assert_same_weights(getattr(got, part), getattr(want, part))
    assert_same(image(got), image(want))


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline(pipeline, variant):
    from diffusers import DiffusionPipeline as cls

    kwargs = {"variant": variant, "device_map": DEVICE, **PIPELINE}
    assert_same_pipeline(ours(cls, pipeline, **kwargs), cls.from_pretrained(pipeline, **kwargs))


def test_a_pipeline_with_packs_for_components(pipeline, tmp_path):
    from diffusers import DiffusionPipeline as cls

    shutil.copytree(pipeline, tmp_path / "p", ignore=shutil.ignore_patterns("*.safetensors*"))
    want = cls.from_pretrained(pipeline, **PIPELINE)
    for part in "unet", "vae", "text_encoder":
        dcp.save(
            getattr(want, part).state_dict(),
            storage_writer=ckptfs.dcp.Writer(tmp_path / "p" / part),
        )
    assert_same_pipeline(ours(cls, tmp_path / "p", **PIPELINE), want)


@pytest.mark.parametrize(
    "kwargs", [{}, {"dtype": torch.bfloat16, "device_map": DEVICE}, {"low_cpu_mem_usage": False}]
)
def test_a_diffusers_model(pipeline, kwargs, tmp_path):
    from diffusers import UNet2DConditionModel as cls

    chosen = {"subfolder": "unet", "variant": "fp16", **kwargs}
    assert_same_weights(ours(cls, pipeline, **chosen), cls.from_pretrained(pipeline, **chosen))
    run("pack", pipeline / "unet", pack := tmp_path / "unet.pack")
    assert_same_weights(ours(cls, pack, **kwargs), cls.from_pretrained(pipeline / "unet", **kwargs))
    with pytest.raises(KeyError, match=r"UNet2DConditionModel needs 'conv_in\.bias'"):
        ours(cls, pack, exclude="conv_in.*", **kwargs)


def test_a_diffusers_model_offloaded_to_disk(pipeline, tmp_path):
    from diffusers import AutoencoderKL as cls

    run("pack", pipeline / "vae", pack := tmp_path / "vae.pack")
    want = cls.from_pretrained(pipeline / "vae")
    places = {name: "cpu" for name, _ in want.named_children()} | {"decoder": "disk"}
    got = ckptfs.from_pretrained(cls, pack, device_map=places, offload_folder=tmp_path / "disk")
    assert got.decoder.conv_in.weight.is_meta
    image = torch.rand(1, 3, 8, 8)
    assert_same(got(image).sample, want(image).sample)
