"""A chat's webhook on loopback. As a script, it runs a command against one until its own input ends."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path


@contextlib.contextmanager
def webhook(receive, refuse_first=0):
    refusals = [503] * refuse_first

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if not refusals:
                receive(body)
            self.send_response(refusals.pop() if refusals else 200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/hook"
        finally:
            server.shutdown()


def main(inbox, *command):
    with webhook(lambda body: Path(inbox).write_text(json.dumps(body))) as url:
        script = subprocess.Popen(command, env={**os.environ, "CHAT_WEBHOOK_URL": url})
        sys.stdin.read()
        script.terminate()
        script.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
