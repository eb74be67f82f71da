"""The reference pages about programs: in Python, in C, and with URLs."""

import re
import ssl
import subprocess
from pathlib import Path

import ckptfs
import pytest
import torch
import torch.distributed as dist
from docs.runner import DEVICE
from python.helpers import assert_same
from python.hf_models import assert_same_model
from safetensors.torch import load_file
from support import BUILD, ROOT, run

from docs import props

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.mark.page("docs/python.md")
def test_python(page):
    page.run("ckptfs.save")
    model = page.names["model"]
    printed = page.run("ckptfs.stream")
    assert printed.startswith("torch.Size([64, 64]) 0\nmodel.weight tensor(")
    assert_same(page.names["state"]["model.weight"], model.weight)
    assert page.names["tensor"].device.type == DEVICE

    attention = props.save_pretrained("llama").model.layers[0].self_attn
    page.run("ckptfs.fill")
    halves = [getattr(attention, f"{x}_proj").weight.chunk(2)[1] for x in "qkv"]
    assert_same(page.names["qkv"], torch.cat(halves))

    page.run("dcp.load")
    assert_same(ckptfs.load("step1")["model.weight"], model.weight)


@pytest.mark.page("docs/library.md")
def test_library(page):
    wanted = props.save_pretrained("llama").model.embed_tokens.weight[8, 0].item()
    program = page.take("int main")
    assert page.run_block(program) == f"{wanted:.9g}\n"

    # The build's own description of the library, with its folders in place of the installed ones.
    described = (BUILD / "src/ckptfs.pc").read_text()
    for name, folder in ("libdir", BUILD / ".libs"), ("includedir", ROOT / "src/include"):
        described = re.sub(f"(?m)^{name}=.*", f"{name}={folder}", described)
    Path("ckptfs.pc").write_text(described)
    Path("rows.c").write_text(program.text)
    page.shell("export PKG_CONFIG_PATH=$PWD")
    page.run("pkg-config")
    assert page.shell(f"LD_LIBRARY_PATH={BUILD}/.libs ./rows") == f"{wanted:.9g}\n"


@pytest.mark.page("docs/remote.md")
def test_remote(page, s3, monkeypatch):
    from remote.servers import Server, files_of

    published, trained = props.save_pretrained("model"), props.save_run("run", steps=[8])
    for folder in "model", "run":
        s3.upload(folder, f"s3://bucket/{folder}")
    props.publish(page.copy(page.folder / "model", "copy"), "org/name")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    request += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out site.pem"
    subprocess.run(request.split(), capture_output=True, check=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(page.folder / "site.pem"))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("site.pem", "key.pem")
    site = page.cleanup.enter_context(Server(files_of(page.folder / "model"), tls))
    page.replace("https://host", site.url)

    assert "step8" in page.run("ckptfs ls")
    for folder in "mnt/safetensors", "out":
        assert_same(load_file(f"{folder}/model.safetensors"), published.state_dict())

    page.run("from_pretrained")
    assert_same_model(page.names["model"], trained)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    page.cleanup.callback(dist.destroy_process_group)
    page.run("group=")
    assert_same_model(page.names["model"], published)

    page.replace("/mnt/run", page.folder / "point")
    page.run("_netdev", then="cp point/step8/tensors/model.lm_head.weight head")
    assert Path("head").read_bytes() == run("cat", "run/step8", "model.lm_head.weight").stdout
