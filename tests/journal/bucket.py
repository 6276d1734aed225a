"""A custom filesystem over a folder, which refuses appends and moves, and can fail or hang."""

import threading
import time

import fsspec.implementations.local
import pyarrow.fs as pafs


class Bucket(pafs.FSSpecHandler):
    def __init__(self):
        super().__init__(fsspec.implementations.local.LocalFileSystem())
        self.failing = False
        self.refused = 0
        self.answering = threading.Event()
        self.answering.set()
        self.writes = []

    def filesystem(self):
        return pafs.PyFileSystem(self)

    def open_output_stream(self, path, metadata):
        self._answer()
        self.writes.append((path, time.monotonic()))
        return super().open_output_stream(path, metadata)

    def get_file_info_selector(self, selector):
        self._answer()
        return super().get_file_info_selector(selector)

    def open_append_stream(self, path, metadata):
        raise NotImplementedError("a bucket cannot append")

    def move(self, source, destination):
        raise NotImplementedError("a bucket cannot move")

    def _answer(self):
        self.answering.wait()
        if self.failing:
            self.refused += 1
            raise OSError("503 Service Unavailable")
