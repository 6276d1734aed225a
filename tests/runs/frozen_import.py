"""A set-up hook for Ray's workers: the first to import Ray Train's worker stops there."""

import contextlib
import os
import signal
import sys


class _Freezer:
    def find_spec(self, name, *_):
        if name == "raywatch.ray_train.worker":
            with contextlib.suppress(FileExistsError):
                os.mkdir(os.environ["FROZEN"])
                os.kill(os.getpid(), signal.SIGSTOP)


def install():
    sys.meta_path.insert(0, _Freezer())
