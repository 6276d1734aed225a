"""A real sshd on a node of a `Cluster`, which lets root log in to that node's scratch home."""

import hashlib
import os
import pwd
import shlex
import shutil
import subprocess
from pathlib import Path

from testbed.host import Env
from testbed.node import Node
from testbed.waiting import wait_until

_SEARCHED = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
# Ray's launcher keeps its SSH control sockets here. Nodes of two clusters would otherwise share connections.
_CONTROL_SOCKETS = f"/tmp/ray_ssh_{hashlib.sha256(b'root').hexdigest()[:10]}"


def why_no_ssh() -> str | None:
    """The reason that Ray's launcher cannot reach a node here, if there is one."""
    programs = ("sshd", "ssh", "ssh-keygen", "rsync", "tmux")
    if missing := [program for program in programs if not shutil.which(program, path=_SEARCHED)]:
        return f"{', '.join(missing)} not found: install openssh-server, openssh-client, rsync and tmux"
    return None


def make_key(path: Path) -> Path:
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True, timeout=60)
    return path


def isolate_logins(node: Node) -> None:
    """ssh and sshd ignore $HOME, and record logins. Mounts that only this node sees keep them off the real files."""
    folder = node.home / ".accounts"
    folder.mkdir()
    others = [entry for entry in pwd.getpwall() if entry.pw_uid != 0]  # sshd needs its own account
    accounts = [f"root:*:0:0::{node.home}:/bin/bash", *(":".join(map(str, entry)) for entry in others)]
    (folder / "passwd").write_text("\n".join(accounts) + "\n")
    (folder / "shadow").write_text("root:*:::::::\n")
    script = f"""
        mount -n --bind {shlex.quote(str(folder))}/passwd /etc/passwd
        if [ -e /etc/shadow ]; then mount -n --bind {shlex.quote(str(folder))}/shadow /etc/shadow; fi
        mkdir -p {_CONTROL_SOCKETS}
        for folder in /run /var/log {_CONTROL_SOCKETS}; do mount -n -t tmpfs -o mode=755 tmpfs $folder; done
        mkdir /run/sshd
    """
    node.run(["bash", "-ec", script], check=True)


def start_sshd(node: Node, key: Path, env: Env) -> None:
    """Accept `key` until the node vanishes. A login gets `env`, and none of the node's own environment."""
    isolate_logins(node)
    folder = node.home / ".sshd"
    folder.mkdir()
    variables = {"TMUX_TMPDIR": str(folder), **env}
    quoted = ('"' + f"{name}={value}".replace('"', r"\"") + '"' for name, value in variables.items())
    settings = [
        f"ListenAddress {node.address}",
        f'HostKey "{make_key(folder / "host_key")}"',
        f'AuthorizedKeysFile "{key}.pub"',
        "AuthenticationMethods publickey",
        "StrictModes no",  # the scratch folder is under /tmp, which anyone may write
        "PidFile none",
        f"SetEnv {' '.join(quoted)}",
    ]
    (folder / "config").write_text("\n".join(settings) + "\n")
    log = folder / "log"
    with log.open("w") as output:
        argv = [shutil.which("sshd", path=_SEARCHED) or "sshd", "-D", "-e", "-f", str(folder / "config")]
        sshd = node.popen(argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    wait_until(lambda: "Server listening" in log.read_text() or sshd.poll() is not None, 120, "sshd to listen")
    if sshd.poll() is not None:
        raise RuntimeError(f"sshd did not start on {node.address}:\n{log.read_text()}")
