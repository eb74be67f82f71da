"""Credentials are found as AWS's tools find them, and requests are signed as botocore signs."""

import datetime as dt
import json
import os
import re
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from mount.kit import noise
from remote.kit import first, put_model, reads
from remote.servers import KEY, SECRET, Reply, s3_error
from support import ROOT, refusal, run

SMALL = noise(3, 25_000)


@pytest.fixture
def model(minio, s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return put_model(minio, f"{s3}/a b+c=%é", SMALL)


def is_readable(model):
    return reads(model, expected=SMALL)


def configure(text, variable="AWS_CONFIG_FILE"):
    Path(os.environ[variable]).write_text(text)


def keys_json(seconds=3600, **more):
    end = dt.datetime.now(dt.UTC) + dt.timedelta(seconds=seconds)
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": end.isoformat()}
    return json.dumps({"Version": 1, **keys, **more})


def test_signatures_are_botocore_s(minio, model, proxy, monkeypatch):
    keys = minio.boto("sts").assume_role(RoleArn="arn:aws:iam::0:role/test", RoleSessionName="test")
    key, secret, token = map(
        keys["Credentials"].get, ("AccessKeyId", "SecretAccessKey", "SessionToken")
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    monkeypatch.setenv("AWS_SESSION_TOKEN", token)
    assert is_readable(model)
    signer = S3SigV4Auth(Credentials(key, secret, token), "s3", "us-east-1")
    assert len(proxy.requests) >= 3
    for seen in proxy.requests:
        names, signature = re.search(
            r"Headers=(.*), Signature=(.*)", seen.headers["Authorization"]
        ).groups()
        assert "x-amz-security-token" in names
        headers = {name: seen.headers[name] for name in names.split(";")}
        request = AWSRequest(seen.method, proxy.url + seen.target, headers)
        request.context["timestamp"] = headers["x-amz-date"]
        text = signer.string_to_sign(request, signer.canonical_request(request))
        assert signer.signature(text, request) == signature


def test_bad_or_missing_keys_are_named_and_not_shown(model, monkeypatch):
    assert "no AWS credentials were found" in refusal("ls", model)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    assert "secret is missing" in refusal("ls", model)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    message = refusal("ls", model)
    assert "SignatureDoesNotMatch" in message
    assert "the environment" in message
    assert "hunter2" not in message


def test_a_public_bucket_needs_none(minio, s3, model):
    bucket = s3.removeprefix("s3://")
    rule = {
        "Effect": "Allow",
        "Principal": {"AWS": ["*"]},
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
    }
    policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    minio.client.put_bucket_policy(Bucket=bucket, Policy=policy)
    assert is_readable(model)


def test_profiles(minio, model, monkeypatch):
    configure(
        f"[default]\naws_access_key_id=no\naws_secret_access_key=no\n\n"
        f"[work]\r\n# aws_access_key_id = old\r\nAWS_ACCESS_KEY_ID = {KEY}\r\n"
        f"aws_secret_access_key={SECRET} \r\n",
        "AWS_SHARED_CREDENTIALS_FILE",
    )
    assert "the profile 'default'" in refusal("ls", model)
    monkeypatch.setenv("AWS_PROFILE", "play")
    assert "profile 'play' was not found" in refusal("ls", model)
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert is_readable(model)
    keys = f"[work]\naws_access_key_id: {KEY}\naws_secret_access_key : {SECRET}\n"
    configure(keys, "AWS_SHARED_CREDENTIALS_FILE")
    assert is_readable(model)


def test_a_process_is_run_once_and_again_before_its_keys_expire(model, tmp_path, mount):
    script, runs = tmp_path / "my keys", tmp_path / "runs"
    (tmp_path / "keys").write_text(keys_json())
    script.write_text(f"echo >>{runs}; cat {tmp_path}/keys")
    configure(f'[default]\ncredential_process = sh "{script}"\n')
    assert is_readable(model)
    assert runs.read_text() == "\n"
    (tmp_path / "keys").write_text(keys_json(2))
    point = mount(model)
    before = runs.read_text()
    time.sleep(2)
    assert (point / "tensors/w").read_bytes() == SMALL.tobytes()
    assert runs.read_text() > before
    script.write_text("exit 3")
    assert "credential_process failed with status 3" in refusal("ls", model)


def test_keys_that_the_server_calls_expired_are_found_anew(model, proxy, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text(keys_json(SessionToken="old"))
    configure(f"[default]\ncredential_process = cat {keys}\n")

    def refuse_old(request):
        keys.write_text(keys_json())
        return request.headers["X-Amz-Security-Token"] and s3_error(400, "ExpiredToken")

    proxy.fault = refuse_old
    assert is_readable(model)


def test_a_role_is_assumed(model, proxy):
    configure(
        "[default]\nrole_arn = arn:aws:iam::0:role/test\nsource_profile = own\n"
        f"[profile own]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    assert is_readable(model)
    assert b"Action=AssumeRole&" in proxy.requests[0].body
    assert all(request.headers["X-Amz-Security-Token"] for request in proxy.requests[1:])


def test_web_identity(model, serve, tmp_path, monkeypatch):
    keys = f"<AccessKeyId>{KEY}</AccessKeyId><SecretAccessKey>{SECRET}</SecretAccessKey>"
    sts = serve(lambda _: Reply(200, f"<R><Credentials>{keys}</Credentials></R>".encode()))
    (tmp_path / "token").write_text("hunter2+/=\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts.url)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::0:role/test")
    sts.fault = first(1, lambda _: s3_error(400, "Throttling"), bool)
    assert is_readable(model)
    form = urllib.parse.parse_qs(sts.requests[-1].body.decode())
    assert form["Action"] == ["AssumeRoleWithWebIdentity"]
    assert form["WebIdentityToken"] == ["hunter2+/="]
    sts.fault = lambda _: s3_error(400, "InvalidIdentityToken", "hunter2 is bad")
    message = refusal("ls", model)
    assert "InvalidIdentityToken" in message
    assert "hunter2" not in message


def test_the_roles_of_a_container_and_an_instance(tmp_path):
    """These steps have default addresses, so they run where there is nothing but loopback."""
    script = ROOT / "tests/remote/roles.py"
    isolate = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([*isolate, sys.executable, script], env=env, check=True, timeout=120)


def test_no_local_command_loads_libcurl(tmp_path):
    done = run("ls", ROOT / "tests/corpus/st_single/ckpt", env={"LD_DEBUG": "files"})
    assert b"libzstd" in done.stderr
    assert b"libcurl" not in done.stderr
