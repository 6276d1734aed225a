"""Microsoft's Blob Storage emulator (Azurite) on loopback. Like a default account, it has no hierarchical namespace."""

import base64
import contextlib
import hmac
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import urlencode

from pyarrow.fs import AzureFileSystem

from testbed.waiting import wait_until

ACCOUNT = "raywatch"
# With keep-alive, some of pyarrow's requests wait for seconds, until Azurite drops the idle connection.
_NO_KEEP_ALIVE = """
const server = require("http").Server.prototype, listen = server.listen;
server.listen = function (...given) {
  this.prependListener("request", (_, response) => { response.shouldKeepAlive = false; });
  return listen.apply(this, given);
};
"""


def why_no_azurite() -> str | None:
    return None if shutil.which("azurite-blob") else "needs `azurite-blob` on PATH (npm: azurite)"


class AzureContainer:
    """`with AzureContainer() as container:` serves the empty container `container.name`."""

    name = "runs"

    def __enter__(self) -> "AzureContainer":
        self._secret = secrets.token_bytes(32)
        self._key = base64.b64encode(self._secret).decode()
        with contextlib.ExitStack() as stack:
            log = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="azurite-")), "log")
            (preload := log.with_name("preload.js")).write_text(_NO_KEEP_ALIVE)
            options = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
            server = subprocess.Popen(
                ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "0", *options],
                cwd=log.parent,
                env={
                    **os.environ,
                    "AZURITE_ACCOUNTS": f"{ACCOUNT}:{self._key}",
                    "NODE_OPTIONS": f"--require {preload}",
                },
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(log.open("wb")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(server.wait)
            stack.callback(server.kill)
            wait_until(lambda: "listens on" in log.read_text() or server.poll() is not None, 180, "Azurite to listen")
            if not (listening := re.search(r"listens on http://(\S+)", log.read_text())):
                raise RuntimeError(f"Azurite did not start:\n{log.read_text()[-3000:]}")
            self.endpoint = listening[1]
            self.filesystem().create_dir(self.name)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def filesystem(self) -> AzureFileSystem:
        where = {f"{service}_storage_authority": self.endpoint for service in ("blob", "dfs")}
        return AzureFileSystem(
            ACCOUNT, account_key=self._key, blob_storage_scheme="http", dfs_storage_scheme="http", **where
        )

    def uri(self, path: str) -> str:
        """With a shared access signature, so that no client looks for other credentials."""
        grant = {"sp": "rwdlac", "ss": "b", "srt": "sco", "se": "2100-01-01T00:00:00Z", "sv": "2019-12-12"}
        signed = [ACCOUNT, *(grant.get(key, "") for key in ("sp", "ss", "srt", "st", "se", "sip", "spr", "sv")), ""]
        signature = base64.b64encode(hmac.digest(self._secret, "\n".join(signed).encode(), "sha256")).decode()
        query = urlencode({"enable_tls": "false", **grant, "sig": signature})
        return f"abfs://{ACCOUNT}@{self.endpoint}/{self.name}/{path}?{query}"
