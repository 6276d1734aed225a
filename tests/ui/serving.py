"""The real `raywatch dashboard`, and a browser to look at it with."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest


@contextmanager
def dashboard(*arguments):
    """Yields its address, without a path."""
    argv = [sys.executable, "-m", "raywatch", "dashboard", "--port=0", *map(str, arguments)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://[^/]+", process.stdout.readline())[0]
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on PATH")
    # No name resolves, so the browser's own background requests go nowhere.
    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=arguments, timeout=180_000)
        try:
            yield browser
        finally:
            browser.close()
