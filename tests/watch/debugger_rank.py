"""A rank and its client as two programs. Like a Ray actor, the rank takes calls one at a time on its main thread.

python debugger_rank.py rank FOLDER SETTINGS_JSON    runs `train` from FOLDER/job.py
python debugger_rank.py client FOLDER
"""

import builtins
import json
import logging
import runpy
import sys
import threading
from multiprocessing.connection import Client, Listener
from pathlib import Path

from raywatch.ui.terminal import debug_session
from raywatch.worker.debugger import session as session_module
from raywatch.worker.debugger.debugger import Debugger


def rank(folder, limit_s=300, post_mortem=False, client_silence_s=None, has_source=True):
    def record(*event):
        with (folder / "events").open("a") as events:
            events.write(json.dumps(event) + "\n")

    if client_silence_s:
        session_module.CLIENT_SILENCE_S = client_silence_s
    logging.basicConfig(level=logging.INFO)
    builtins.print = lambda *values, **options: logging.info("%s", values)  # as Ray Train does
    debugger = Debugger(lambda *pause: record("pause", *pause), lambda: record("resume"), limit_s, post_mortem)
    debugger.install()
    if has_source:
        train = runpy.run_path(str(folder / "job.py"))["train"]
    else:  # The same path leads to the file for the client, and to nothing for the rank.
        module = {"__name__": "job"}
        exec(compile((folder / "job.py").read_text(), "/proc/self/cwd/driver.py", "exec"), module)
        train = module["train"]

    def training_thread():
        try:
            record("returned", debugger.run(train))
        except BaseException as error:
            record("raised", repr(error))

    with Listener("socket") as listener:
        threading.Thread(target=training_thread, daemon=True).start()
        record("listening")
        while True:
            try:
                with listener.accept() as connection:
                    connection.send(debugger.exchange(connection.recv()))
            except (EOFError, ConnectionError):
                pass


def call(folder, request, timeout_s=3):
    with Client(str(folder / "socket")) as connection:
        connection.send(request)
        if not connection.poll(timeout_s):
            raise TimeoutError
        try:
            return connection.recv()
        except EOFError:
            raise ConnectionError("it closed the connection") from None


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    if sys.argv[1] == "rank":
        rank(folder, **json.loads(sys.argv[3]))
    else:
        sys.exit(debug_session(lambda request: call(folder, request), lambda: "THE STACKS", rank=3))
