"""As much of S3 as loaders use, as slow as S3 is, on loopback.

It serves a folder by sendfile, so it leaves the processor to its clients as a distant server does.
It checks no signature, and counts what is uploaded without keeping it.
"""

import contextlib
import http.server
import multiprocessing
import os
import re
import socket
import time
import urllib.parse

DELAY = 0.05  # seconds to the first byte
RATE = 90e6  # bytes a second, for each connection
STEP = 1 << 19
MOST_CATCHING_UP = 0.02  # seconds
ETAG = '"1"'


def paced(size):
    """Yields the offset and length of each step, once the link could have carried it."""
    due = time.monotonic()
    for at in range(0, size, STEP):
        length = min(STEP, size - at)
        due = max(due + length / RATE, time.monotonic() - MOST_CATCHING_UP)
        time.sleep(max(due - time.monotonic(), 0))
        yield at, length


def listing(bucket, prefix):
    folder, start = os.path.split(prefix)
    entries = [
        f"<Contents><Key>{path.relative_to(bucket)}</Key><Size>{path.stat().st_size}</Size>"
        f"<ETag>{ETAG}</ETag><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
        if path.is_file()
        else f"<CommonPrefixes><Prefix>{path.relative_to(bucket)}/</Prefix></CommonPrefixes>"
        for path in sorted((bucket / folder).glob(f"{start}*"))
    ]
    return (
        f"<ListBucketResult><IsTruncated>false</IsTruncated>{''.join(entries)}</ListBucketResult>"
    )


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def begin(self, status, size, headers=(), received=0):
        with self.server.counts.get_lock():
            self.server.counts[0] += 1
            self.server.counts[1] += received + (size if self.command == "GET" else 0)
        time.sleep(DELAY)
        self.send_response_only(status)
        for header in ("Content-Length", size), ("ETag", ETAG), *headers:
            self.send_header(*header)
        self.send_header("Last-Modified", "Mon, 01 Jan 2024 00:00:00 GMT")
        self.end_headers()

    def say(self, text, received=0):
        self.begin(200, len(text), received=received)
        self.wfile.write(text.encode())

    def send_file(self, path):
        first, size = 0, path.stat().st_size
        if found := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(found[1]), min(int(found[2] or size), size - 1)
            headers, size = [("Content-Range", f"bytes {first}-{last}/{size}")], last + 1 - first
        self.begin(206 if found else 200, size, headers if found else ())
        with path.open("rb", buffering=0) as file:
            for at, length in paced(size if self.command == "GET" else 0):
                self.connection.sendfile(file, first + at, length)

    def read(self):
        url = urllib.parse.urlsplit(self.path)
        path = self.server.folder / urllib.parse.unquote(url.path).lstrip("/")
        if "list-type" in (query := dict(urllib.parse.parse_qsl(url.query))):
            self.say(listing(path, query.get("prefix", "")))
        elif path.is_file():
            self.send_file(path)
        else:
            self.begin(404, 0)

    def write(self):
        size, room = int(self.headers.get("Content-Length", 0)), memoryview(bytearray(STEP))
        for _, length in paced(size):
            self.rfile.readinto(room[:length])
        self.say(f"<Result><UploadId>1</UploadId><ETag>{ETAG}</ETag></Result>", size)

    do_GET = do_HEAD = read
    do_PUT = do_POST = do_DELETE = write

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.socket.bind(self.server_address)

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@contextlib.contextmanager
def slow_s3(folder):
    """Serves each subfolder as a bucket, to every AWS client. Yields [requests, bytes] so far."""
    fork, port = multiprocessing.get_context("fork"), 0
    counts = fork.Array("q", 2)
    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            with Server(("127.0.0.1", port), Handler) as server:
                server.folder, server.counts, port = folder, counts, server.socket.getsockname()[1]
                process = fork.Process(target=server.serve_forever, daemon=True)
                process.start()
                stack.callback(process.kill)
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
            AWS_ACCESS_KEY_ID="bench",
            AWS_SECRET_ACCESS_KEY="bench",
            AWS_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
        )
        yield counts
