"""The Unity Catalog server, moto for S3 and Glue, and a proxy that can lose or change what passes."""

import importlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stores import HOST, S3_KEYS, Relay, Reply, free_ports, serve, status

API = "/api/2.1/unity-catalog"

SERVER_PROPERTIES = """server.env=test
server.authorization=disable
s3.bucketPath.0=s3://lake
s3.region.0=us-east-1
s3.awsRoleArn.0=arn:aws:iam::000000000000:role/test
s3.accessKey.0={accessKey}
s3.secretKey.0={secretKey}
s3.sessionToken.0=test-session-token
""".format_map(S3_KEYS)

HIBERNATE_PROPERTIES = """hibernate.connection.driver_class=org.h2.Driver
hibernate.connection.url=jdbc:h2:mem:catalog;DB_CLOSE_DELAY=-1
hibernate.hbm2ddl.auto=create
"""


@contextmanager
def running(command: list[str], folder: Path, port: int, path: str) -> Iterator[None]:
    """A server, once it answers at `path`."""
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 180
        while status(port, "GET", path, {}) != 200:
            assert process.poll() is None and time.monotonic() < deadline, (folder / "server.log").read_text()
            time.sleep(0.2)
        yield
    finally:
        process.kill()
        process.wait()


class Unity:
    def __init__(self, port: int) -> None:
        self.port = port

    def call(self, path: str, body: object = None, method: str | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        url, headers = f"http://{HOST}:{self.port}{API}/{path}", {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method)) as reply:
            return json.loads(reply.read() or "null") if method is None else None

    def delta(self, name: str, body: object = None) -> Any:
        """Loads or updates a table through the API for Delta."""
        return self.call("delta/v1/catalogs/{}/schemas/{}/tables/{}".format(*name.split(".")), body)


@contextmanager
def unity_server(folder: Path) -> Iterator[Unity]:
    (folder / "etc/conf").mkdir(parents=True)
    (folder / "etc/conf/server.properties").write_text(SERVER_PROPERTIES)
    (folder / "etc/conf/hibernate.properties").write_text(HIBERNATE_PROPERTIES)
    # It also takes the port after this one, which is free in the tests' own namespace.
    (port,) = free_ports(1)
    java = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-cp", f"{os.environ['DDLAKE_UNITY']}/*"]
    with running(
        [*java, "io.unitycatalog.server.UnityCatalogServer", "--port", str(port)], folder, port, f"{API}/catalogs"
    ):
        yield Unity(port)


def aws_options(port: int) -> dict[str, str]:
    keys = {"aws_access_key_id": S3_KEYS["accessKey"], "aws_secret_access_key": S3_KEYS["secretKey"]}
    return keys | {"aws_endpoint": f"http://{HOST}:{port}", "aws_allow_http": "true", "aws_region": "us-east-1"}


def aws_client(service: str, port: int) -> Any:
    keys = {key: value for key, value in aws_options(port).items() if "access_key" in key}
    # It ships no types.
    return importlib.import_module("boto3").client(service, "us-east-1", endpoint_url=f"http://{HOST}:{port}", **keys)


@contextmanager
def moto_server(folder: Path) -> Iterator[int]:
    """The port of a server that has the bucket `lake`."""
    (port,) = free_ports(1)
    with running([sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(port)], folder, port, "/moto-api/"):
        aws_client("s3", port).create_bucket(Bucket="lake")
        yield port


@dataclass
class Exchange:
    """A request that has reached the proxy. `send` passes it on to the server."""

    path: str
    body: bytes
    headers: dict[str, str]
    send: Callable[[], Reply]

    def is_commit(self) -> bool:
        return b'"add-commit"' in self.body


def as_reply(code: int, body: object) -> Reply:
    content = json.dumps(body).encode()
    return code, [("Content-Type", "application/json"), ("Content-Length", str(len(content)))], content


def proxy(port: int, handle: Callable[[Exchange], Reply | None]) -> str:
    """The URL of a proxy. It closes the connection if `handle` gives no reply."""

    class Handler(Relay):
        def forward(self, body: bytes) -> None:
            headers = {key.lower(): value for key, value in self.headers.items()}
            reply = handle(Exchange(self.path, body, headers, lambda: self.fetch(port, body)))
            if reply:
                self.reply(*reply)
            else:
                self.close_connection = True

    return f"http://{HOST}:{serve(Handler)}"
