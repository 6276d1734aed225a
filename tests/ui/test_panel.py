"""The panel in headless Chromium."""

import re

import pytest

from raywatch.journal.reader import find_run
from tests.journal.conftest import registry_home  # noqa: F401
from tests.journal.simulated import SimulatedRun, eventful_run
from tests.ui.serving import chromium, dashboard

sync_api = pytest.importorskip("playwright.sync_api", reason="needs the playwright package")
expect = sync_api.expect
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error, a broken content policy or a request to another host."""
    page = browser.new_page(viewport={"width": 1280, "height": 900}, color_scheme="light")
    page.set_default_timeout(120_000)
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
    yield page
    page.close()
    assert problems == []


@pytest.fixture
def address():
    with dashboard() as address:
        yield f"{address}/raywatch/"


def fits(page):
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    return True


def test_it_follows_a_run_from_before_its_start_until_the_server_goes(page, tmp_path):
    with dashboard() as address:
        page.goto(f"{address}/raywatch")
        expect(page.get_by_text("No runs yet")).to_be_visible()
        run = eventful_run(tmp_path / "resnet")
        expect(page.locator("#verdict")).to_contain_text("All 8 ranks are healthy")
        expect(page.locator("#figures")).to_contain_text("99.7%")
        expect(page.locator("#warnings")).to_contain_text("Cuda failure 'out of memory'")
        expect(page.locator("#timeline rect.attempt")).to_have_count(4)
        expect(page.locator(".curve")).to_have_count(2)
        page.locator("#timeline .fault text", has_text="hang").click()
        stacks = page.locator(".incident pre", has_text="data.py:88 in __getitem__")
        expect(stacks).to_be_visible()
        expect(page.get_by_text("detection 7.8 s · rescue 0.22 s")).to_be_visible()

        run.fault(action="wait")
        run.journal.emit("state", state="waiting", detail="6 of 8 GPUs")
        expect(page.locator("#verdict")).to_contain_text("6 of 8 GPUs")
        expect(stacks).to_be_visible()
        run.end()
        expect(page.locator("#verdict")).to_contain_text("Finished")
    expect(page.locator("#problem")).to_contain_text("does not answer. This is the run as of")


def test_a_stall_is_not_called_healthy_and_a_power_cap_is_no_trouble(page, address, tmp_path):
    run = SimulatedRun(tmp_path / "run", ago_s=600, gpus=True)
    run.train(2)
    run.observe([{**rank, "gpu": {**rank["gpu"], "throttling": ("software power cap",)}} for rank in run.ranks()])
    run.go_live()
    page.goto(address)
    expect(page.locator("#verdict")).to_contain_text(re.compile(r"No step for 1\d min. Every rank answers"))
    run.end()


def test_a_run_s_text_stays_text(page, address, tmp_path):
    text = "<img src=x onerror=alert(1)><b>bold</b>" + "x" * 160
    run = SimulatedRun(tmp_path / "run", name=text)
    run.journal.report(1, {text: 1.0})
    run.observe([{**rank, "phase": text, "node": text} for rank in run.ranks()])
    run.fault(summary=text, evidence=(text,), stacks=text, advice=text, note=text, node=text)
    run.journal.emit("warning", key="k", message=text, nccl=True)
    run.end("failed", text)
    page.goto(address)
    page.locator(".incident summary").click()
    for part in ("h1 >> visible=true", "#runs", "#metric", ".rank >> nth=0", "pre >> nth=1", "#warnings"):
        expect(page.locator(part)).to_contain_text(text)
    assert page.locator("main img").count() == page.locator("b", has_text="bold").count() == 0
    assert fits(page)


@pytest.mark.parametrize("workers", [512, 4096])
def test_a_large_run_fits_a_screen_and_its_odd_ranks_stand_out(page, address, tmp_path, workers):
    run = SimulatedRun(tmp_path / "run", workers, gpus=True, per_node=8)
    run.go_live()
    ranks = run.ranks()
    for rank in ranks[200:208]:
        rank["heartbeat_age_s"] = 3.2
    ranks[77]["gpu"]["throttling"] = ("too hot",)
    run.observe(ranks)
    page.goto(address)
    expect(page.locator(".cell.bad")).to_have_count(8)
    expect(page.locator(".cell")).to_have_count(workers)
    expect(page.locator("#standouts")).to_contain_text("throttled: too hot")
    assert page.locator("#ranks").bounding_box()["height"] < 450
    page.locator(".cell").nth(500).click()
    expect(page.locator("#standouts")).to_contain_text("rank 500")
    page.set_viewport_size({"width": 360, "height": 700})
    assert fits(page)
    run.end()


def test_old_stacks_other_runs_and_themes(page, address, tmp_path):
    run = SimulatedRun(tmp_path / "many", ago_s=1000)
    for number in range(15):
        run.train(3)
        run.recover(run.fault(stacks=f"stacks number {number}"), 1)
    run.end()
    SimulatedRun(tmp_path / "other").end()
    page.goto(f"{address}#{find_run('many').id}")
    page.get_by_text("Show 5 more").click()
    page.locator(".incident summary").last.click()
    expect(page.locator(".incident").last).to_contain_text("stacks number 0")
    page.locator("#runs").select_option(find_run("other").id)
    expect(page.locator("#verdict h1")).to_have_text("other")

    light, dark = "rgb(244, 246, 249)", "rgb(14, 18, 24)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_text("Light theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)
