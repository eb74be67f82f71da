"""The roles of a container and an instance. test_credentials.py runs it with only loopback."""

import fcntl
import json
import os
import socket
import struct

from remote.servers import Reply, Server, s3_error
from support import refusal

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
ROLES = "/latest/meta-data/iam/security-credentials/"


def keys(name):
    found = {"AccessKeyId": name, "SecretAccessKey": "s", "Token": f"{name}-token"}
    return Reply(200, json.dumps({**found, "Expiration": "2100-01-01T00:00:00Z"}).encode())


def answer(request):
    if request.path == "/container":
        return keys("container") if request.headers["Authorization"] == "pass" else Reply(401)
    if request.path == "/latest/api/token":
        assert request.method == "PUT"
        return Reply(200, b"session")
    if request.path.startswith(ROLES):
        if request.headers["X-aws-ec2-metadata-token"] != "session":
            return Reply(401)
        return keys("instance") if request.path == f"{ROLES}worker" else Reply(200, b"worker")
    return s3_error(403, "AccessDenied")


def attempt(server, **settings):
    """The message, and the session token with which S3 was asked."""
    server.requests.clear()
    env = {
        **os.environ,
        "AWS_ENDPOINT_URL": server.url,
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{server.url}/",
        **settings,
    }
    return refusal("ls", "s3://b/m", env=env), server.requests[-1].headers["X-Amz-Security-Token"]


def main():
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    routes = open("/proc/net/route").readlines()[1:]  # noqa: SIM115
    assert not routes, "this must run where there is only loopback"
    with Server(answer) as server:
        assert attempt(server)[1] is None
        assert all(request.path == "/b" or request.path == "/b/m" for request in server.requests)
        message, token = attempt(server, AWS_EC2_METADATA_DISABLED="false")
        assert (token, "the instance's role" in message) == ("instance-token", True)

        container = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{server.url}/container"}
        assert "the container's agent" in attempt(server, **container)[0]
        message, token = attempt(server, **container, AWS_CONTAINER_AUTHORIZATION_TOKEN="pass")
        assert (token, "the container's role" in message) == ("container-token", True)

        server.fault = lambda request: Reply(404) if request.path == ROLES else None
        assert "no AWS credentials" in attempt(server, AWS_EC2_METADATA_DISABLED="false")[0]


main()
