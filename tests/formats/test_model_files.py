"""The libraries that write a model's folder get the same model from each copy of it."""

import ast
import gc
import importlib.util
import json
import os
import re
from pathlib import Path

import pytest
from formats.craft import contents, manifest, safetensors, write
from support import run

pytestmark = [pytest.mark.torch, pytest.mark.slow]
WORDS = ["[UNK]", "[PAD]", "a", "b", "c", "query", ":"]


def source_of(package):
    return Path(importlib.util.find_spec(package).origin).parent


def names_in(files, pattern):
    return {name for file in files for name in re.findall(pattern, file.read_text())}


def test_every_name_that_the_libraries_write_is_carried(tmp_path):
    from transformers import tokenization_utils_base, utils

    models = source_of("transformers") / "models"
    names = {
        name
        for table in names_in(models.glob("*/tokenization_*.py"), r"VOCAB_FILES_NAMES = ({[^}]*})")
        for name in re.findall(r': "([^"]+)"', table)
    }
    for extras in names_in(models.glob("*/configuration_*.py"), r" extra_\w*files:.* = (\(.*\))"):
        names |= set(ast.literal_eval(extras))
    for module in utils, tokenization_utils_base:
        constants = (value for key, value in vars(module).items() if key.isupper())
        names |= {c for c in constants if isinstance(c, str) and re.fullmatch(r"\w+\.j\w+", c)}
    modules = source_of("sentence_transformers").glob("**/modules/**/*.py")
    names |= names_in(modules, r'"([\w-]+\.json)"')
    names |= {f"{utils.CHAT_TEMPLATE_DIR}/rag.jinja", "config_sentence_transformers.json"}
    processors = models.glob("*/processing_*.py")
    for arguments in names_in(processors, r"def __init__\(([^)]*)\)"):
        second = set(re.findall(r"\b\w+_tokenizer\b", arguments)) - {"audio_tokenizer"}
        names |= {f"{folder}/tokenizer.json" for folder in second}
    names -= {"modelcard.json"}  # which nothing loads
    assert {"spiece.model", "chat_template.jinja", "qformer_tokenizer/tokenizer.json"} < names
    write(tmp_path, dict.fromkeys(names, b"{}") | {"model.safetensors": safetensors({"w": b"1"})})
    assert set(manifest(tmp_path)["assets"]) == names


@pytest.fixture
def copies(tmp_path, mount):
    """copies(folder) gives its export and its mount, and those of its pack."""

    def make(folder):
        pack = tmp_path / "model.pack"
        run("export", folder, tmp_path / "exported")
        run("pack", folder, pack, "--compress")
        run("export", pack, tmp_path / "unpacked")
        mounted = (mount(source) / "safetensors" for source in (folder, pack))
        return [str(path) for path in (tmp_path / "exported", tmp_path / "unpacked", *mounted)]

    yield make
    gc.collect()  # a model may still map its file in a mount


def tokenizer():
    import tokenizers
    import transformers

    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    core = tokenizers.Tokenizer(model)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")


def language_model():
    import transformers

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": len(WORDS), "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def logits(model):
    import torch

    return model(torch.tensor([[2, 3, 4]])).logits.tolist()


@pytest.mark.parametrize("safe", [True, False])
def test_the_same_embeddings(tmp_path, copies, safe):
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(**sizes, intermediate_size=8, vocab_size=len(WORDS))
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")
    stages = [modules.Transformer(str(tmp_path / "bert")), modules.Pooling(8, "max")]
    model = SentenceTransformer(
        modules=[*stages, modules.Dense(8, 4), modules.Normalize()],
        prompts={"query": "query: "},
        default_prompt_name="query",
        device="cpu",
    )
    model.save(str(tmp_path / "model"), safe_serialization=safe, create_model_card=False)
    expected = model.encode(["a b c", "c"]).tolist()
    for copy in copies(tmp_path / "model"):
        assert SentenceTransformer(copy, device="cpu").encode(["a b c", "c"]).tolist() == expected


def test_the_same_prompts_and_the_weights_that_the_config_names(tmp_path, copies):
    import transformers

    folder, model, chat = tmp_path / "model", language_model(), tokenizer()
    chat.chat_template = {"default": "a {{ messages[0].content }}", "tool_use": "b {{ tools }}"}
    chat.save_pretrained(folder)
    model.save_pretrained(folder)
    os.rename(folder / "model.safetensors", tmp_path / "own")
    language_model().save_pretrained(folder)
    os.rename(tmp_path / "own", folder / "own.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "own.safetensors"
    (folder / "config.json").write_text(json.dumps(config))

    def prompts(chat):
        messages, tool = [{"role": "user", "content": "c"}], {"function": {"name": "f"}}
        return [
            chat.apply_chat_template(messages, tools, tokenize=False) for tools in (None, [tool])
        ]

    assert [prompt[0] for prompt in prompts(chat)] == ["a", "b"]
    for copy in folder, *copies(folder):
        assert prompts(transformers.AutoTokenizer.from_pretrained(copy)) == prompts(chat)
        assert logits(transformers.AutoModelForCausalLM.from_pretrained(copy)) == logits(model)


def test_a_stale_unsharded_file_wins_as_it_does_for_transformers(tmp_path):
    import transformers

    language_model().save_pretrained(tmp_path)
    language_model().save_pretrained(tmp_path, max_shard_size=1000)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).transformer.wte.weight
    assert contents(tmp_path)["transformer.wte.weight"] == loaded.detach().numpy().tobytes()


@pytest.mark.parametrize("safe", [True, False])
def test_the_same_adapter(tmp_path, copies, safe):
    import copy

    import peft

    base = language_model()
    config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
    tuned = peft.get_peft_model(copy.deepcopy(base), config).eval()
    tuned.save_pretrained(tmp_path / "adapter", safe_serialization=safe)
    assert logits(tuned) != logits(base)
    for folder in copies(tmp_path / "adapter"):
        assert logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)) == logits(tuned)


def test_the_same_diffusers_model(tmp_path, copies):
    import diffusers
    import torch

    model = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2)
    model.save_pretrained(tmp_path / "vae")
    for copy in copies(tmp_path / "vae"):
        loaded = diffusers.AutoencoderKL.from_pretrained(copy).state_dict()
        torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_tensors_that_were_saved_from_xla(tmp_path, protocol):
    import ckptfs
    import torch

    class OnDevice:
        def __init__(self, array, dtype):
            self.arguments = array, dtype, "xla:0", False

        def __reduce__(self):
            return torch._utils._rebuild_device_tensor_from_numpy, self.arguments

    array = torch.randn(70, 90).numpy()
    state = {
        "plain": OnDevice(array, torch.float32),
        "fortran": OnDevice(array.T, torch.float32),
        "bf16": OnDevice(array, torch.bfloat16),
        "scalar": OnDevice(torch.tensor(7).numpy(), torch.int64),
        "empty": OnDevice(array[:0], torch.float32),
    }
    torch.save(state, tmp_path / "a.pt", pickle_protocol=protocol)
    expected = torch.load(tmp_path / "a.pt", map_location="cpu", weights_only=False)
    run("pack", tmp_path / "a.pt", tmp_path / "a.pack")
    for file in "a.pt", "a.pack":
        loaded = ckptfs.load(tmp_path / file, device="cpu")
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    assert torch.equal(
        ckptfs.open(tmp_path / "a.pt")["fortran"][50:, 3].torch(), expected["plain"][3, 50:]
    )
