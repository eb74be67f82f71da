"""A test marked @pytest.mark.page(PATH) runs that page's code: see Page in runner.py.

It makes the files and names that the page assumes, runs blocks, and asserts what the page promises.
The blocks that it has not taken by its end are then run in the page's order.
"""

import os
import sys
from pathlib import Path

import pytest
from docs.runner import Page
from support import isolate


def pytest_itemcollected(item):
    if item.get_closest_marker("page"):
        item.add_marker("torch")
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    result = yield
    if pyfuncitem.get_closest_marker("page"):
        pyfuncitem.funcargs["page"].run_rest()
    return result


@pytest.fixture
def page(request, tmp_path_factory, monkeypatch):
    """Nothing of the user's is read, and the hub is a cache that props.publish() fills."""
    from huggingface_hub import constants

    folder, tools = tmp_path_factory.mktemp("page"), tmp_path_factory.mktemp("tools")
    isolate(
        monkeypatch,
        tools,
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        XDG_CACHE_HOME=tools / "cache",
        GLOO_SOCKET_IFNAME="lo",
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tools / "huggingface/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(folder)
    opened = Page(request.node.get_closest_marker("page").args[0], folder, tools)
    with opened.cleanup:
        yield opened


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from remote.servers import running_minio

    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        server.client.create_bucket(Bucket="bucket")
        yield server


@pytest.fixture
def s3(page, minio, monkeypatch):
    """The MinIO that serves s3://bucket, which is empty."""
    for key in minio.keys("s3://bucket"):
        minio.client.delete_object(Bucket="bucket", Key=key)
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return minio
