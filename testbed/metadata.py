"""A metadata server on loopback that speaks the notice protocols of GCE, EC2 and Azure."""

import json
import secrets
import subprocess
import sys
import threading
import time
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from testbed.host import Host
from testbed.waiting import wait_until

VM_NAME = "spot-vm-1"
NODE_METADATA_HOST = "127.0.0.1:8169"  # fixed, so that a node can be given GCE_METADATA_HOST before its server starts

_Answer = tuple[int, str, dict[str, str]]


class MetadataServer:
    """Serves from a thread of this process. Use it in a `with` statement."""

    def __init__(self, port: int = 0, spot: bool = True) -> None:
        self.spot = spot
        self.requests: list[str] = []
        self.mishaps: list[tuple[int, str]] = []  # (status, body) to answer the next requests with
        self.aws_action: dict[str, Any] | None = None
        self.azure_events: list[dict[str, Any]] = []
        self._aws_tokens: set[str] = set()
        self._gce: dict[str, tuple[str, str]] = {}
        self._changed = threading.Condition()
        self.set_gce("preempted", "FALSE")
        self.set_gce("maintenance-event", "NONE")
        self.set_gce("scheduling/preemptible", "TRUE" if spot else "FALSE")
        self._server = _Server(("127.0.0.1", port), _Handler)
        self._server.metadata = self
        self.host = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> "MetadataServer":
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def set_gce(self, key: str, value: str) -> None:
        with self._changed:
            self._gce[key] = (value, secrets.token_hex(8))
            self._changed.notify_all()

    def preempt(self, seconds: float = 120) -> None:
        """Give notice in all three protocols. GCE's carries no time."""
        end = time.time() + seconds
        self.aws_action = {"action": "terminate", "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(end))}
        self.azure_events.append(azure_event(not_before=formatdate(end, usegmt=True)))
        self.set_gce("preempted", "TRUE")

    def answer(self, method: str, target: str, headers: Message) -> _Answer:
        self.requests.append(target)
        if self.mishaps:
            return *self.mishaps.pop(0), {}
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if url.path.startswith("/computeMetadata/v1/instance/"):
            return self._answer_gce(url.path.removeprefix("/computeMetadata/v1/instance/"), query, headers)
        if url.path.startswith("/latest/"):
            return self._answer_aws(method, url.path, headers)
        if url.path.startswith("/metadata/"):
            return self._answer_azure(url.path, query, headers)
        return 404, "", {}

    def _answer_gce(self, key: str, query: dict[str, str], headers: Message) -> _Answer:
        if headers["Metadata-Flavor"] != "Google" or "X-Forwarded-For" in headers:
            return 403, "", {}
        if key not in self._gce:
            return 404, "", {}
        with self._changed:
            if query.get("wait_for_change") == "true":
                seen = query.get("last_etag", self._gce[key][1])
                timeout_s = int(query["timeout_sec"]) if "timeout_sec" in query else None
                self._changed.wait_for(lambda: self._gce[key][1] != seen, timeout_s)
            value, etag = self._gce[key]
        return 200, value, {"ETag": etag, "Metadata-Flavor": "Google"}

    def _answer_aws(self, method: str, path: str, headers: Message) -> _Answer:
        if (method, path) == ("PUT", "/latest/api/token"):
            if "X-aws-ec2-metadata-token-ttl-seconds" not in headers:
                return 400, "", {}
            self._aws_tokens.add(token := secrets.token_hex())
            return 200, token, {}
        if headers["X-aws-ec2-metadata-token"] not in self._aws_tokens:
            return 401, "", {}
        if path == "/latest/meta-data/instance-life-cycle":
            return 200, "spot" if self.spot else "on-demand", {}
        if path == "/latest/meta-data/spot/instance-action" and self.aws_action:
            return 200, json.dumps(self.aws_action), {}
        return 404, "", {}

    def _answer_azure(self, path: str, query: dict[str, str], headers: Message) -> _Answer:
        if headers["Metadata"] != "true" or "api-version" not in query:
            return 400, "", {}
        if path == "/metadata/instance/compute/name" and query.get("format") == "text":
            return 200, VM_NAME, {}
        if path == "/metadata/instance/compute/priority" and query.get("format") == "text":
            return 200, "Spot" if self.spot else "Regular", {}
        if path == "/metadata/scheduledevents":
            return 200, json.dumps({"DocumentIncarnation": len(self.azure_events), "Events": self.azure_events}), {}
        return 404, "", {}


class NodeMetadata:
    """A `MetadataServer` on the loopback of one node of a `Cluster`. It ends with that node, or on `close`."""

    host = NODE_METADATA_HOST

    def __init__(self, node: Host) -> None:
        argv = [sys.executable, "-m", "testbed.metadata"]
        self._process = node.popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self._ask("count")

    def preempt(self, seconds: float = 120) -> None:
        self._ask(f"preempt {seconds}")

    def await_requests(self, count: int) -> None:
        """A GCE watcher has seen the all-clear after 4. A notice from before that leaves it no time."""
        wait_until(lambda: self._ask("count") >= count, 120, f"{count} requests to the metadata server")

    def close(self) -> None:
        self._process.communicate(timeout=60)

    def _ask(self, line: str) -> int:
        assert self._process.stdout
        print(line, file=self._process.stdin, flush=True)
        if not (requests := self._process.stdout.readline()):
            raise RuntimeError("the node's metadata server has ended")
        return int(requests)


def azure_event(kind: str = "Preempt", vm: str = VM_NAME, not_before: str = "") -> dict[str, Any]:
    return {
        "EventId": secrets.token_hex(8),
        "EventType": kind,
        "EventStatus": "Scheduled" if not_before else "Started",
        "NotBefore": not_before,
        "Resources": [vm],
    }


class _Server(ThreadingHTTPServer):
    metadata: MetadataServer

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a watcher may end while its request is held
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        status, body, headers = self.server.metadata.answer(self.command, self.path, self.headers)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body.encode()))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_PUT = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


if __name__ == "__main__":
    with MetadataServer(int(NODE_METADATA_HOST.partition(":")[2])) as server:
        for line in sys.stdin:
            if line.startswith("preempt"):
                server.preempt(float(line.split()[1]))
            print(len(server.requests), flush=True)
