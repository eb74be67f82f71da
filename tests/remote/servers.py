"""Servers on loopback for the tests of remote checkpoints: MinIO, and Python ones with faults."""

import contextlib
import dataclasses
import email.utils
import hashlib
import http.client
import http.server
import mimetypes
import os
import re
import shutil
import socket
import struct
import subprocess
import threading
import urllib.parse
from pathlib import Path

import boto3
import botocore.config
from support import wait_until

KEY, SECRET = "testkey", "testsecret123"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answers(port, path):
    with contextlib.suppress(OSError), contextlib.closing(connect(port)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=120)


class Minio:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        self.client = self.boto("s3")

    def boto(self, service):
        return boto3.client(
            service,
            endpoint_url=self.url,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=botocore.config.Config(signature_version="s3v4" if service == "s3" else "v4"),
        )

    def put(self, url, data):
        bucket, key = url.removeprefix("s3://").split("/", 1)
        self.client.put_object(Bucket=bucket, Key=key, Body=data)

    def get(self, url):
        bucket, key = url.removeprefix("s3://").split("/", 1)
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()

    def keys(self, url):
        """All those of the URL's bucket."""
        found = self.client.list_objects_v2(Bucket=url.split("/")[2])
        return sorted(entry["Key"] for entry in found.get("Contents", []))

    def uploads(self, url):
        """The unfinished ones in the URL's bucket."""
        return self.client.list_multipart_uploads(Bucket=url.split("/")[2]).get("Uploads", [])

    def upload(self, folder, url):
        """Copies a folder's tree with AWS's own client, and returns `url`."""
        for path in sorted(Path(folder).rglob("*")):
            if path.is_file():
                self.put(f"{url}/{path.relative_to(folder)}", path.read_bytes())
        return url


@contextlib.contextmanager
def running_minio(folder):
    program = shutil.which("minio")
    assert program, "minio is not on PATH; scripts/test installs it"
    port = free_port()
    settings = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_SITE_REGION": "us-east-1",
        "MINIO_API_ODIRECT": "off",
        "MINIO_API_REQUESTS_MAX": "10000",
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]
    with (folder / "minio.log").open("wb") as log:
        server = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
    try:
        wait_until(lambda: server.poll() is not None or answers(port, "/minio/health/cluster"), 90)
        assert server.poll() is None, (folder / "minio.log").read_text()
        yield Minio(port)
    finally:
        server.kill()
        server.wait()
        shutil.rmtree(folder / "data", ignore_errors=True)


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes
    sent: int = 0

    @property
    def path(self):
        return urllib.parse.unquote(self.target.partition("?")[0])

    @property
    def range(self):
        """The first byte and the end that it asks for, or None."""
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        return found and (int(found[1]), int(found[2]) + 1)


@dataclasses.dataclass
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = dataclasses.field(default_factory=dict)
    cut: int | None = None  # the body stops after this many bytes, and then comes `end`
    end: str = "close"  # or "reset", or "stall" until the server stops


def s3_error(status, code, message="as the test asked", **headers):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Reply(status, body.encode(), {k.replace("_", "-"): v for k, v in headers.items()})


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.requests.append(request)
        reply = self.server.fault(request) or self.server.answer(request)
        self.send_response_only(reply.status)
        for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        request.sent = len(reply.body[: reply.cut])
        self.wfile.write(reply.body[: reply.cut])
        if reply.cut is not None:
            self.close_connection = True
            if reply.end == "reset":
                linger = struct.pack("ii", 1, 0)
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                os.close(self.connection.detach())
            elif reply.end == "stall":
                self.server.stopping.wait()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    """Gives each request to `fault`, and to `answer` if that returns None. Keeps `requests`."""

    request_queue_size = 1024

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.fault, self.requests = answer, lambda request: None, []
        self.stopping = threading.Event()
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)
        self.server_address = self.socket.getsockname()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)


def forward_to(port):
    """An `answer` that makes a Server a proxy. Signatures stay whole."""

    def answer(request):
        with contextlib.closing(connect(port)) as connection:
            connection.putrequest(request.method, request.target, True, True)
            for name, value in request.headers.items():
                connection.putheader(name, value)
            connection.endheaders(request.body or None)
            reply = connection.getresponse()
            headers = {k: v for k, v in reply.getheaders() if k.lower() != "transfer-encoding"}
            return Reply(reply.status, reply.read(), headers)

    return answer


def send_file(request, path):
    if not path.is_file():
        return Reply(404)
    data, status = path.read_bytes(), 200
    headers = {
        "ETag": f'"{hashlib.md5(data).hexdigest()}"',
        "Last-Modified": email.utils.formatdate(path.stat().st_mtime, usegmt=True),
        "Content-Type": mimetypes.guess_type(path)[0] or "application/octet-stream",
    }
    if request.range:
        first, end = request.range[0], min(request.range[1], len(data))
        if first >= end:
            return Reply(416)
        headers["Content-Range"] = f"bytes {first}-{end - 1}/{len(data)}"
        data, status = data[first:end], 206
    return Reply(status, data, headers)


def files_of(folder):
    """An `answer` like a plain web server's: ranges and ETags, but no listing and no If-Match."""
    return lambda request: send_file(request, folder / request.path.lstrip("/"))
