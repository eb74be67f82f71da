"""https:// and http://: TLS, redirects, and the secrets in a URL."""

import base64
import json
import os
import ssl
import subprocess
from pathlib import Path

import pytest
from formats.craft import contents
from mount.kit import noise, safetensors_bytes
from remote.kit import put_model, reads, write_model
from remote.servers import Reply, files_of, send_file
from support import CORPUS, refusal, run


@pytest.fixture
def tensors(tmp_path):
    return write_model(tmp_path / "site/my model")


@pytest.fixture
def site(serve, tensors, tmp_path):
    return serve(files_of(tmp_path / "site"))


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    path.write_bytes(
        subprocess.run(command.split() + names, capture_output=True, check=True).stdout
    )
    return path


@pytest.fixture
def secure_site(serve, tensors, tmp_path, certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return serve(files_of(tmp_path / "site"), context)


def test_a_folder_an_index_and_a_file(site, tensors, tmp_path):
    for path in "my model", "my%20model/", "my%20model/model.safetensors.index.json":
        assert contents(f"{site.url}/{path}") == tensors
    assert contents(f"{site.url}/my model/model-00001-of-00002.safetensors") == {
        "w0": tensors["w0"]
    }
    run("export", f"{site.url}/my model", tmp_path / "out")
    assert (tmp_path / "out/config.json").exists()
    assert "No such file" in refusal("ls", f"{site.url}/other")


def test_dcp(serve):
    site = serve(files_of(CORPUS))
    run("diff", f"{site.url}/dcp_2d_mesh/ckpt", CORPUS / "dcp_2d_mesh/ckpt")


def test_tls_is_verified(secure_site, site, tensors, certificate, monkeypatch):
    url = f"{secure_site.url}/my model"
    assert "certificate" in refusal("ls", url)
    assert not secure_site.requests
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert contents(url) == tensors
    assert "host name" in refusal("ls", url.replace("127.0.0.1", "localhost")).replace(
        "stn", "st n"
    )
    secure_site.fault = lambda it: Reply(302, headers={"Location": site.url + it.target})
    assert "not HTTPS" in refusal("ls", url)
    assert not site.requests


def test_a_presigned_url(minio, s3):
    put_model(minio, f"{s3}/a+b c")
    where = {"Bucket": s3.removeprefix("s3://"), "Key": "a+b c/model.safetensors"}
    assert reads(minio.client.generate_presigned_url("get_object", where))


def test_secrets_reach_their_server_and_nothing_else(site, serve, tensors, mount):
    password = "Basic " + base64.b64encode(b"me:hunter2/").decode()

    def answer(request):
        target, _, query = request.target.partition("?")
        if request.headers["Authorization"] != password or query != "sig=hunter3":
            return Reply(403)
        return Reply(307, headers={"Location": site.url + target})

    front = serve(answer)
    url = front.url.replace("//", "//me:hunter2%2F@") + "/my%20model?sig=hunter3"
    point = mount(url)
    assert (point / "tensors/w1").read_bytes() == tensors["w1"]
    shown = [
        run("ls", "--json", url).stdout.decode(),
        (point / "manifest.json").read_text(),
        Path("/proc/self/mounts").read_text(),
        refusal("cat", url, "none"),
        refusal("ls", url.replace("hunter3", "hunter4")),
        refusal("ls", url.replace("%2F", "/")),
        *(f"{request.target} {request.headers['Authorization']}" for request in site.requests),
    ]
    assert not [text for text in shown if "hunter" in text or password in text]


def test_urls_that_differ_only_in_their_queries_are_different_files(serve, tmp_path):
    for number, query in enumerate(["", "version=1", "version=2"]):
        (tmp_path / f"file{query}").write_bytes(safetensors_bytes({"w": noise(number, 100)}))
    server = serve(lambda it: send_file(it, tmp_path / it.target[1:].replace("?", "")))
    url = f"{server.url}/file"
    for other, status in ("", 1), ("?version=1", 0), ("?version=2", 1):
        run("diff", f"{url}?version=1", url + other, status=status)


def test_a_name_is_never_url_syntax(site, tmp_path, mount):
    write_model(tmp_path / "site/private")
    index = {"weight_map": {"w0": "%2e%2e/private/model-00001-of-00002.safetensors"}}
    point = mount(f"{site.url}/my model")
    assert not (point / "%2e%2e%2fprivate").exists()
    (tmp_path / "site/my model/model.safetensors.index.json").write_text(json.dumps(index))
    assert "this shard is missing" in refusal("ls", f"{site.url}/my model")


def test_others_see_nothing_beyond_the_source(site, tmp_path, mount):
    if os.geteuid():
        pytest.skip("needs root")
    (tmp_path / "site/my model/config.json").rename(tmp_path / "site/config.json")
    url = f"{site.url}/my model"
    assert (mount(url) / "safetensors/config.json").exists()
    shared = mount(url, "allow_other")
    assert (shared / "tensors/w0").stat().st_mode & 0o004
    assert not (shared / "safetensors/config.json").exists()


def test_servers_that_cannot_serve(site):
    url = f"{site.url}/my model/model-00001-of-00002.safetensors"

    def without(*names):
        def fault(request):
            del request.headers[names[0]]
            reply = site.answer(request)
            reply.headers = {k: v for k, v in reply.headers.items() if k not in names}
            return reply

        return fault

    for fault, cause in [
        (without("Range"), "ignores Range"),
        (without("ETag", "Last-Modified"), "neither ETag nor Last-Modified"),
        (lambda _: Reply(200, b"<html>", {"Content-Type": "text/html"}), "a web page"),
        (lambda it: Reply(302, headers={"Location": it.target}), "too many redirects"),
        (lambda _: Reply(302, headers={"Location": "file:///nothing"}), "not HTTPS"),
    ]:
        site.fault = fault
        assert cause in refusal("ls", url)
    site.fault = without("ETag")
    run("verify", url)
