"""A server that fails for a while is waited for, and one that cannot serve is named."""

import dataclasses
import email.utils
import signal
import subprocess
import time

import pytest
from remote.kit import MIB, WEIGHTS, first, is_bulk, put_model, reads
from remote.servers import Reply, s3_error
from support import CKPTFS, refusal, wait_until


@pytest.fixture
def model(minio, s3):
    return put_model(minio, f"{s3}/m")


def cut(proxy, at, end):
    return lambda request: dataclasses.replace(proxy.answer(request), cut=at, end=end)


@pytest.mark.parametrize("matches", [is_bulk, bool], ids=["tensors", "listing"])
@pytest.mark.parametrize(
    "reply",
    [
        s3_error(503, "SlowDown"),
        s3_error(500, "InternalError"),
        s3_error(400, "RequestTimeout"),
        s3_error(400, "ExpiredToken"),
        Reply(429),
        Reply(200, b"x" * 10, cut=0, end="reset"),
    ],
    ids=["throttled", "failed", "timeout", "expired", "too many", "reset"],
)
def test_what_passes_is_tried_again(proxy, model, reply, matches):
    if reply.cut is not None:
        proxy.fault = first(3, cut(proxy, 0, "reset"), matches)
    else:
        proxy.fault = first(3, lambda _: reply, matches)
    assert reads(model)


@pytest.mark.parametrize("end", ["close", "stall"])
def test_a_body_that_stops_is_taken_up_where_it_did(proxy, model, end):
    proxy.fault = first(2, cut(proxy, MIB, end))
    began = time.monotonic()
    assert reads(model)
    assert time.monotonic() - began < 20, "it waited for the stall to time out"
    cut_off = next(request for request in proxy.requests if request.sent == MIB)
    assert (cut_off.range[0] + MIB, cut_off.range[1]) in [it.range for it in proxy.requests]


def test_retries_end(proxy, model, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    proxy.fault = lambda _: s3_error(503, "SlowDown", "Please reduce your request rate.")
    assert "SlowDown: Please reduce your request rate (HTTP 503)" in refusal("ls", model)
    assert len(proxy.requests) == 3


def test_a_pause_that_the_server_asks_for_is_kept(proxy, model):
    times = []

    def throttle(_):
        times.append(time.monotonic())
        return Reply(429, headers={"Retry-After": "1"}) if len(times) == 1 else None

    proxy.fault = throttle
    assert reads(model)
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize("honours_if_match", [True, False])
def test_an_object_that_is_replaced_during_a_load(minio, proxy, model, honours_if_match):
    def replace(request):
        if is_bulk(request):
            put_model(minio, model, WEIGHTS[::-1].copy())
            if not honours_if_match:
                del request.headers["If-Match"]

    proxy.fault = replace
    assert "changed after the checkpoint was opened" in refusal("load", "--device=cpu", model)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda reply: reply.headers.pop("Content-Range"), "another range"),
        (lambda reply: reply.headers.update({"Content-Range": "bytes 1-9/99"}), "another range"),
        (lambda reply: reply.headers.update({"Content-Encoding": "gzip"}), "encoding 'gzip'"),
    ],
)
def test_bytes_that_are_not_the_range_are_never_taken(proxy, model, spoil, cause):
    def fault(request):
        reply = proxy.answer(request)
        spoil(reply)
        return reply

    proxy.fault = first(9, fault)
    assert cause in refusal("load", "--device=cpu", model)


def test_a_wrong_region_is_put_right(model, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert reads(model)


def test_a_region_that_stays_wrong_is_named(proxy, model):
    proxy.fault = lambda _: s3_error(301, "PermanentRedirect", x_amz_bucket_region="eu-north-1")
    assert "the bucket is in the region eu-north-1" in refusal("ls", model)


def test_the_server_s_clock_is_followed(proxy, model):
    there = email.utils.formatdate(time.time() + 600, usegmt=True)
    proxy.fault = first(1, lambda _: s3_error(403, "RequestTimeTooSkewed", Date=there), bool)
    assert reads(model)
    soon = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + 300))
    assert proxy.requests[0].headers["X-Amz-Date"] < soon < proxy.requests[1].headers["X-Amz-Date"]


def test_a_file_needs_no_right_to_list(proxy, model):
    proxy.fault = lambda it: s3_error(403, "AccessDenied") if "list-type" in it.target else None
    assert reads(f"{model}/model.safetensors")
    assert "AccessDenied" in refusal("ls", model)


def test_nobody_listens(model, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    assert "127.0.0.1 port 1" in refusal("ls", model)


def test_ctrl_c_during_a_stall(proxy, model, tmp_path):
    proxy.fault = first(999, cut(proxy, 0, "stall"))
    with subprocess.Popen([CKPTFS, "pack", model, tmp_path / "out.pack"]) as child:
        wait_until(lambda: any(map(is_bulk, proxy.requests)))
        child.send_signal(signal.SIGINT)
        assert child.wait(15) == -signal.SIGINT
    assert not list(tmp_path.iterdir())
