import contextlib
import itertools

import huggingface_hub.constants  # noqa: F401 (it keeps its settings, so it must not see ours)
import pytest
from remote.servers import Server, forward_to, running_minio
from support import isolate

bucket_numbers = itertools.count()


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3(minio, own_settings, monkeypatch):
    """The URL of an empty bucket, with the environment set to reach it."""
    name = f"bucket{next(bucket_numbers)}"
    minio.client.create_bucket(Bucket=name)
    for key, value in minio.env.items():
        monkeypatch.setenv(key, value)
    return f"s3://{name}"


@pytest.fixture
def serve():
    """serve(answer) returns a Server that lasts for the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Server(*args, **options))


@pytest.fixture
def proxy(minio, s3, serve, monkeypatch):
    """Stands between ckptfs and MinIO. Set its `fault`, and look at its `requests`."""
    server = serve(forward_to(minio.port))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server
