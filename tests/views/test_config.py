"""The dtype option reaches config.json, or from_pretrained would cast the weights back."""

import pytest
from support import corpus_case, run

CONFIG = r"""{"dtype" :
 "%s", "eps": 1e-05, "limit": [0.0, Infinity], "note": "\"dtype\": \"float32\" \\",
 "text_config": {"torch_dtype":"%s"}, "vocabulary": {"dtype": 7}, "codes": {"dtype": "int8"},
 "compute_dtype": "float32", "names": ["dtype", "float32"], "padding": "%s"}"""


def config(dtype):
    return CONFIG % (dtype, dtype, "x" * 200_000)


def test_only_the_dtypes_change_on_every_road(tmp_path, write_safetensors, mount):
    source = write_safetensors({"w": ("F32", [1], bytes(4))}, "model/model.safetensors").parent
    (source / "config.json").write_text(config("float32"))
    run("pack", source, tmp_path / "plain.pack")
    run("pack", source, tmp_path / "compressed.pack", "--compress")
    run("pack", source, tmp_path / "cast.pack", "--dtype=bf16")
    point = mount(source, "dtype=bf16")
    uncast = source, tmp_path / "plain.pack", tmp_path / "compressed.pack", mount(source)
    roads = [(path, "--dtype=bf16") for path in uncast] + [(tmp_path / "cast.pack",), (point,)]
    for i, (path, *flags) in enumerate(roads):
        run("export", path, tmp_path / str(i), *flags)
        assert (tmp_path / str(i) / "config.json").read_text() == config("bfloat16")
    assert (point / "safetensors/config.json").read_text() == config("bfloat16")


@pytest.mark.parametrize("text", [b"", b'{"dtype": "float32', b'"\\', b'{"dtype"', b"\0\xff"])
def test_a_broken_config_is_passed_on(text, tmp_path, write_safetensors):
    source = write_safetensors({"w": ("F32", [1], bytes(4))}, "model/model.safetensors").parent
    (source / "config.json").write_bytes(text)
    run("export", source, tmp_path / "out", "--dtype=f16")
    assert (tmp_path / "out/config.json").read_bytes() == text


@pytest.mark.torch
def test_from_pretrained_takes_the_dtype(mount):
    import torch
    from transformers import AutoModelForCausalLM

    view = mount(corpus_case("st_hf_sharded")[0], "dtype=float16") / "safetensors"
    assert AutoModelForCausalLM.from_pretrained(view, dtype="auto").dtype == torch.float16
