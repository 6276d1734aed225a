"""cluster.yaml on Ray's `local` provider: a laptop, a head and three workers, each a machine of the testbed."""

import json
import subprocess
import tempfile
from pathlib import Path

import yaml

from testbed import ssh, wait_until
from testbed.metadata import NodeMetadata
from tests.launcher import image

ROOT = Path(__file__).parents[2]
PATIENCE_S = 300
DASHBOARD = "http://localhost:8265"


class Rehearsal:
    def __init__(self, cluster, bucket):
        self.head, self.laptop = cluster.head, cluster.add_machine()
        self.workers = [cluster.add_machine() for _ in range(3)]
        # The autoscaler counts a `local` head as one of the workers, and so leaves the last machine unused.
        self._unused = cluster.add_machine()
        self.bucket = bucket
        self._storage = bucket.uri("runs", bucket.serve_on(self._unused))
        self.file = self.laptop.home / "cluster.yaml"

        # The testbed's address and token must not do the launcher's work for it.
        for name in ("RAY_ADDRESS", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"):
            del self.laptop.env[name]
        self.laptop.env["TMPDIR"] = str(self.laptop.home)
        ssh.isolate_logins(self.laptop)
        key = ssh.make_key(self.laptop.home / "key")
        for node in (self.head, *self.workers):
            image.give_login_profile(node)
            ssh.start_sshd(node, key, _login_env(node, cpus=0 if node is self.head else 1))
        self.metadata = {node: NodeMetadata(node) for node in self.workers}
        self._tell_the_head_that_it_runs()
        self.file.write_text(yaml.safe_dump(self._local_config(key)))

    def _local_config(self, key):
        """Only the machines and the bucket's address differ from cluster.yaml, and the packages come installed."""
        config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
        del config["available_node_types"], config["head_node_type"]
        addresses = [node.address for node in (*self.workers, self._unused)]
        return config | {
            "provider": {"type": "local", "head_ip": self.head.address, "worker_ips": addresses},
            "auth": {"ssh_user": "root", "ssh_private_key": str(key)},
            "max_workers": len(addresses),
            "setup_commands": [
                config["setup_commands"][0].replace("gs://YOUR_BUCKET/runs", self._storage),
                f"ln -sfn {image.virtualenv()} ~/raywatch-venv",
            ],
            "head_setup_commands": [],
        }

    def _tell_the_head_that_it_runs(self):
        """A cloud would. The `local` provider notes it only on the laptop, and the autoscaler needs a running head."""
        tags = {"ray-node-type": "head", "ray-user-node-type": "local.cluster.node", "ray-node-status": "up-to-date"}
        state = {self.head.address: {"state": "running", "tags": tags}}
        (self.head.root / "tmp/ray/cluster-raywatch.state").write_text(json.dumps(state))

    def ray(self, *arguments):
        """Run a `ray` command on the laptop, in the checkout. Returns its output."""
        # Into a file: ssh leaves a process behind for a while, which would hold a pipe open.
        with tempfile.TemporaryFile("w+") as log:
            done = self.laptop.run(["ray", *arguments], cwd=ROOT, stdout=log, stderr=log, timeout=PATIENCE_S)
            log.seek(0)
            output = log.read()
        assert done.returncode == 0, output
        return output

    def open_tunnel(self):
        self.laptop.popen(["ray", "dashboard", self.file], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        wait_until(lambda: self.get(f"{DASHBOARD}/api/version")[0] == 200, PATIENCE_S, "the tunnel to the dashboard")

    def get(self, url, signed_in=True):
        """The status and the body, as the laptop gets them. The status is 0 if nothing answers."""
        token = (self.laptop.home / ".ray/auth_token").read_text().strip()
        header = ["--header", f"Authorization: Bearer {token}"] if signed_in else []
        argv = ["curl", "--silent", "--max-time", "100", "--write-out", "\n%{http_code}", *header, url]
        body, _, status = self.laptop.run(argv).stdout.rpartition("\n")
        return int(status), body

    def joined(self):
        """The addresses of Ray's living nodes."""
        status, body = self.get(f"{DASHBOARD}/api/v0/nodes")
        nodes = json.loads(body)["data"]["result"]["result"] if status == 200 else []
        return {node["node_ip"] for node in nodes if node["state"] == "ALIVE"}

    def screen(self):
        """What `ray attach --tmux` would show."""
        argv = ["tmux", "capture-pane", "-p", "-J", "-S", "-"]
        return self.head.run(argv, {"TMUX_TMPDIR": str(self.head.home / ".sshd")}).stdout


def _login_env(node, cpus):
    quiet = ("RAY_USAGE_STATS_", "RAY_enable_worker_prestart", "RAY_prestart_", "GLOO_")
    return {
        **{name: value for name, value in node.env.items() if name.startswith(quiet)},
        "GCE_METADATA_HOST": NodeMetadata.host,
        "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": cpus}),  # how a cloud's node gets its type's `resources`
        "PYTHONPATH": str(node.home / "raywatch-src"),  # each node runs the copy that `file_mounts` gave it
    }
