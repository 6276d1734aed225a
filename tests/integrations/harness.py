"""Launches one of this folder's scripts with the faults and the readings of `tests.runs.harness`."""

import json
import subprocess
import sys
import threading
import uuid
from dataclasses import asdict
from pathlib import Path

from tests.runs.harness import Run


class Script(Run):
    """`linger` holds the run open until `hurry`."""

    def __init__(self, cluster, module, faults=(), *, name=None, env=None, linger=False, **config):
        self.cluster, self.faults = cluster, faults
        self.name = name or f"{module}-{uuid.uuid4().hex[:6]}"
        self.folder = cluster.shared / f"launch-{uuid.uuid4().hex[:6]}"
        self.folder.mkdir()
        self.path = cluster.shared / "runs" / self.name
        if linger:
            (self.folder / "linger").touch()
        config.update(name=self.name, storage=str(self.path.parent), folder=str(self.folder))
        config["faults"] = [asdict(fault) for fault in faults]
        argv = [sys.executable, "-m", f"tests.integrations.{module}", json.dumps(config)]
        with (self.folder / "output").open("w") as output:
            self.process = cluster.head.popen(argv, env, stdout=output, stderr=subprocess.STDOUT)
        self.launched.append(self)
        threading.Thread(target=self._play, daemon=True).start()


def files_in(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}
