"""The Python package takes URLs."""

import errno
import os
import pathlib
import signal
import subprocess
import sys

import pytest
from remote.kit import first
from remote.servers import Reply, files_of
from support import BUILD, CORPUS, wait_until

# Python is not built with the sanitizers, so their runs leave these out along with PyTorch's.
pytestmark = pytest.mark.torch
sys.path.insert(0, str(BUILD / "python"))
HUB = {
    key: value
    for key, value in os.environ.items()
    if key.lower().endswith(("_proxy", "hf_endpoint"))
}


@pytest.fixture(scope="module")
def model():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(700, 2000), torch.nn.Linear(2000, 3))


def assert_loads(load, model):
    import torch

    found = {name: torch.zeros_like(tensor) for name, tensor in model.state_dict().items()}
    load(found)
    torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_load_load_into_and_the_reader(minio, s3, model, tmp_path):
    import ckptfs.dcp
    import torch.distributed.checkpoint as dcp

    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "step")
    url = minio.upload(tmp_path / "step", f"{s3}/step")
    assert_loads(lambda found: found.update(ckptfs.load(pathlib.Path(url), device="cpu")), model)
    assert_loads(lambda found: ckptfs.load_into(found, url), model)
    assert_loads(lambda found: dcp.load(found, storage_reader=ckptfs.dcp.Reader(url)), model)
    assert ckptfs.dcp.Reader.validate_checkpoint_id(url)


def test_save(minio, s3, model, tmp_path, monkeypatch):
    import ckptfs
    from safetensors.torch import load

    monkeypatch.chdir(tmp_path)
    ckptfs.save(model, f"{s3}/m.safetensors")
    assert_loads(lambda found: found.update(load(minio.get(f"{s3}/m.safetensors"))), model)
    ckptfs.save(model, pathlib.Path(s3, "run/m.pack"), compress=True)
    assert_loads(lambda found: ckptfs.load_into(found, f"{s3}/run/m.pack"), model)
    assert not os.listdir()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("earlier", [0, 1])
def test_the_writer_and_a_save_that_overtakes(minio, s3, proxy, model, earlier):
    import ckptfs.dcp
    import torch.distributed.checkpoint as dcp

    def save(state):
        dcp.save(state, storage_writer=ckptfs.dcp.Writer(f"{s3}/step"))

    other = {name: -tensor for name, tensor in model.state_dict().items()}
    for _ in range(earlier):
        save(other)
    proxy.fault = first(
        1,
        lambda _: save(model.state_dict()),
        lambda request: request.method == "PUT" and request.path.endswith("pack.commit"),
    )
    with pytest.raises(dcp.CheckpointException, match="began after this one has finished"):
        save(other)
    assert len(minio.keys(s3)) == 2, "one part and the commit file"
    assert_loads(lambda found: ckptfs.load_into(found, f"{s3}/step"), model)


def test_a_replaced_object_a_fork_and_a_secret(minio, s3, model):
    import ckptfs
    from safetensors.torch import save

    minio.put(f"{s3}/m.safetensors", save(model.state_dict()))
    where = {"Bucket": s3.removeprefix("s3://"), "Key": "m.safetensors"}
    with ckptfs.open(minio.client.generate_presigned_url("get_object", where)) as checkpoint:
        assert "Signature" not in repr(checkpoint)
        expected = model[0].weight.detach().numpy().tobytes()
        assert checkpoint["0.weight"].tobytes() == expected
        if not (child := os.fork()):
            os._exit(checkpoint["0.weight"].tobytes() != expected)
        assert checkpoint["0.weight"].tobytes() == expected
        assert os.waitpid(child, 0)[1] == 0
        minio.put(f"{s3}/m.safetensors", save({k: -v for k, v in model.state_dict().items()}))
        with pytest.raises(OSError, match="changed after") as raised:
            checkpoint["0.weight"].tobytes()
        assert raised.value.errno == errno.ESTALE
    with pytest.raises(FileNotFoundError):
        ckptfs.open(f"{s3}/none")


def test_a_urls_secrets_stay_out_of_errors_and_served_names(serve):
    import ckptfs
    from ckptfs._engine import public_name
    from transformers import AutoModelForCausalLM

    plain = serve(files_of(CORPUS)).url + "/st_hf_sharded/ckpt"
    url = plain.replace("//", "//me:hunter2@") + "?sig=hunter3"
    with pytest.raises(KeyError, match=r"st_hf_sharded/ckpt: .* needs") as raised:
        ckptfs.from_pretrained(AutoModelForCausalLM, url, exclude="*layers.0.*")
    assert "hunter" not in str(raised.value)
    assert public_name(url) == plain
    assert public_name("hf://org/name@v1") == "hf://org/name@v1"


def test_ctrl_c_while_opening(s3, proxy):
    proxy.fault = first(99, lambda _: Reply(200, b"<List", cut=0, end="stall"), bool)
    command = [sys.executable, "-c", f"import ckptfs; ckptfs.open('{s3}/m')"]
    env = {**os.environ, "PYTHONPATH": str(BUILD / "python")}
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE) as child:
        wait_until(lambda: proxy.requests)
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=15)[1]


@pytest.mark.slow
def test_a_real_model_from_the_hub(monkeypatch, tmp_path):
    """The one test that leaves this machine, for the hub endpoint that is configured."""
    import ckptfs
    import torch
    import transformers

    monkeypatch.delenv("HF_ENDPOINT")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for key, value in HUB.items():
        monkeypatch.setenv(key, value)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    ours = ckptfs.from_pretrained(transformers.AutoModel, f"hf://{name}")
    theirs = transformers.AutoModel.from_pretrained(name, cache_dir=tmp_path / "theirs")
    tokens = torch.tensor([[101, 7592, 2088, 102]])
    assert torch.equal(ours(tokens).last_hidden_state, theirs(tokens).last_hidden_state)


def test_save_refuses_the_name_of_a_folder(minio, s3, tmp_path):
    import ckptfs

    for parent in s3, tmp_path:
        with pytest.raises(IsADirectoryError, match="new/: names a folder"):
            ckptfs.save(entries := iter([("step", 1)]), f"{parent}/run/new/")
        assert list(entries)
    assert not minio.keys(s3) and not (tmp_path / "run").exists()
