"""Draws docs/panel.png from a simulated run: `python -m tests.ui.screenshot`."""

import os
import tempfile
from pathlib import Path

from tests.journal.simulated import eventful_run
from tests.ui.serving import chromium, dashboard


def main():
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["RAYWATCH_HOME"] = f"{scratch}/home"
        run = eventful_run(f"{scratch}/resnet50")
        with dashboard() as address, chromium() as browser:
            page = browser.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=1.5)
            page.goto(f"{address}/raywatch/")
            page.wait_for_selector(".incident")
            page.evaluate("document.getElementById('location').hidden = true")
            page.screenshot(path=Path(__file__).parents[2] / "docs/panel.png", full_page=True)
        run.end()


if __name__ == "__main__":
    main()
