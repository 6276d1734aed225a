"""A real S3-compatible server (SeaweedFS) on loopback, behind a proxy that can answer 503."""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem

KEY, SECRET, REGION = "raywatch", "raywatch-test-secret", "us-east-1"


def why_no_bucket() -> str | None:
    return None if shutil.which("weed") else "needs SeaweedFS's `weed` on PATH (conda-forge: seaweedfs)"


class Bucket:
    """`with Bucket() as bucket:` serves the bucket `bucket.name`. Only the proxy listens on `host`."""

    name = "runs"

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._host = host
        self.refuse: Callable[[str, str], bool] = lambda method, path: False
        """Says which requests get a 503."""
        self.refused = 0

    def __enter__(self) -> "Bucket":
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        with contextlib.ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bucket-")))
            log = stack.enter_context((home / "log").open("wb"))
            command, port = _command(home)
            server = subprocess.Popen(command, cwd=home, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(server.wait)
            stack.callback(server.kill)
            proxy = stack.enter_context(ThreadingHTTPServer((self._host, 0), _handler(self, port)))
            threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
            stack.callback(proxy.shutdown)
            self.endpoint = f"http://{self._host}:{proxy.server_address[1]}"
            self._wait_until_writable(server, home / "log")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def filesystem(self, **options: Any) -> S3FileSystem:
        settings = {"access_key": KEY, "secret_key": SECRET, "region": REGION, "endpoint_override": self.endpoint}
        return S3FileSystem(**{**settings, **options})

    def uri(self, path: str) -> str:
        host = self.endpoint.removeprefix("http://")
        return f"s3://{KEY}:{SECRET}@{self.name}/{path}?region={REGION}&scheme=http&endpoint_override={host}"

    def _wait_until_writable(self, server: subprocess.Popen, log: Path) -> None:
        filesystem = self.filesystem(allow_bucket_creation=True, retry_strategy=AwsStandardS3RetryStrategy(1))
        deadline = time.monotonic() + 180
        while True:
            try:
                filesystem.create_dir(self.name)
                with filesystem.open_output_stream(f"{self.name}/ready") as stream:
                    stream.write(b"ready")
                return
            except OSError as error:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.2)


def _command(home: Path) -> tuple[list[str], int]:
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": KEY, "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (home / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    settings = {
        **ports,
        "dir": home,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.electionTimeout": "1s",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        "filer.localSocket": home / "filer.sock",
        "s3": "true",
        "s3.config": home / "s3.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.localSocket": home / "s3.sock",
        "s3.port.iceberg": 0,
    }
    return ["weed", "server", *(f"-{name}={value}" for name, value in settings.items())], ports["s3.port"]


def _handler(bucket: Bucket, port: int) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def forward(self) -> None:
            body = self._body()
            if bucket.refuse(self.command, self.path):
                bucket.refused += 1
                self._reply(503, [], b"<Error><Code>SlowDown</Code><Message>Slow down</Message></Error>")
                return
            try:
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    response = upstream.getresponse()
                    reply = response.status, response.getheaders(), response.read()
            except OSError:
                reply = 502, [], b""
            self._reply(*reply)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        def _body(self) -> bytes:
            """As it came, chunks and all, since the headers go on unchanged."""
            if "chunked" not in self.headers.get("Transfer-Encoding", ""):
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            parts, size = [], 1
            while size:
                line = self.rfile.readline()
                size = int(line.split(b";")[0] or b"0", 16)
                parts += [line, self.rfile.read(size + 2)]
            return b"".join(parts)

        def _reply(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
            self.send_response_only(status)
            fields = {name.lower(): value for name, value in headers if name.lower() != "transfer-encoding"}
            for name, value in {"content-length": str(len(content)), **fields}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):  # tests kill clients in the middle of a request
                super().handle()

        def log_message(self, *_: Any) -> None:
            pass

    return Handler
