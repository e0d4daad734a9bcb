"""The player's page, in Chromium."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from litloom.lit_models import Simulator
from support.data import decode_video
from support.player import bar, pixels, png, serving, turning_simulator
from support.running import litloom

QUIET = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"
expect.set_options(timeout=30_000)


@pytest.fixture
def server(rooms_model):
    with serving(turning_simulator(rooms_model), rooms_model, fps=8) as server:
        yield server


@pytest.fixture
def robot_server(robot_demo):
    """Its first action's name is markup, and its data set is gone."""
    model = shutil.copytree(robot_demo / "model", Path("model"))
    config = json.loads((model / "config.json").read_text())
    config["litloom"]["origin"] |= {"action_names": ["<img src=x>", "y", "grip"], "dataset_root": "/gone"}
    (model / "config.json").write_text(json.dumps(config))
    with serving(Simulator.from_pretrained(model), model, fps=4) as server:
        yield server


@pytest.fixture
def text_server(narrow_wan):
    short = "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", "world/tiny", "--data.path", narrow_wan / "vectors", *short) == 0
    with serving(Simulator.from_pretrained(path := "run/checkpoints/last.ckpt"), path) as server:
        yield server


@pytest.fixture
def visit():
    """Opens an address. Ask for it after the server, since Playwright takes this thread's event loop."""
    path, faults = shutil.which("chromium") or shutil.which("google-chrome"), []
    if path is None and "LITLOOM_REQUIRE_BROWSER" not in os.environ:
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=QUIET) as browser:

        def open_page(url, **device):
            page = browser.new_page(**device)
            page.on("pageerror", faults.append)
            page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
            page.goto(url)
            expect(page.locator("#reset")).to_be_enabled()
            return page

        yield open_page
    assert faults == []


def shown(page):
    return pixels(page.evaluate("document.getElementById('picture').toDataURL()"))


def bar_place(page):
    """From 0 at the left to 31 at the right."""
    return np.average(np.arange(32), weights=shown(page)[16, :, 0].astype(float) ** 2)


def until(page, condition):
    for _ in range(600):
        if condition():
            return True
        page.wait_for_timeout(50)
    return False


def upload(page, content):
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": content})


def start_at_the_bar(page):
    upload(page, png(bar()))
    assert until(page, lambda: shown(page)[16, 0].max() < 30 and abs(bar_place(page) - 15.5) < 0.5)


def test_keys_turn_the_picture_the_right_way_and_the_world_survives_a_reload_and_a_drop(server, visit):
    page = visit(server.url)
    start_at_the_bar(page)
    page.keyboard.press("ArrowRight")
    assert until(page, lambda: bar_place(page) < 14.5)
    expect(page.locator("#delay")).not_to_have_text("–")
    page.keyboard.press("r")
    assert until(page, lambda: abs(bar_place(page) - 15.5) < 0.5)
    page.keyboard.press("ArrowLeft")
    assert until(page, lambda: bar_place(page) > 16.5)

    page.wait_for_timeout(500)
    before = shown(page)
    page.reload()
    expect(page.locator("#reset")).to_be_enabled()
    assert np.array_equal(shown(page), before)
    (stream,) = server.streams.values()
    asyncio.run_coroutine_threadsafe(stream.socket.close(), server.loop).result()
    assert until(page, lambda: [one for one in server.streams.values() if one is not stream])
    assert len(server.worlds) == 1

    upload(page, b"not a picture")
    expect(page.locator("#error")).to_contain_text("not an image")
    with page.expect_download() as download:
        page.click("#save")
    assert len(decode_video(download.value.path())) >= 2


@pytest.mark.parametrize(("width", "height"), [(375, 667), (800, 360)])
def test_on_a_phone_the_buttons_are_in_view_and_steer(server, visit, width, height):
    page = visit(server.url, viewport={"width": width, "height": height}, has_touch=True, is_mobile=True)
    start_at_the_bar(page)
    for selector in ("#picture", "#keys button[value=w]", "#keys button[value=right]", *["#reset"] * (width < height)):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#picture").bounding_box()["height"] > 220
    page.tap("#keys button[value=right]")
    assert until(page, lambda: bar_place(page) < 14.5)


def test_a_robots_names_stay_text_and_a_slider_takes_over_from_the_replay(robot_server, visit):
    page = visit(robot_server.url)
    expect(page.locator("#sliders span")).to_have_text(["<img src=x>", "y", "grip"])
    page.click("#replay")
    expect(page.locator("#truth")).to_be_visible()
    page.locator("#sliders input").first.fill("0.5")
    expect(page.locator("#truth")).to_be_hidden()
    expect(page.locator("#sliders output").first).to_have_text("0.5")


def test_a_prompt_is_typed_without_steering_and_stays_text(text_server, visit):
    page, prompts = visit(text_server.url), []
    (world,) = text_server.worlds.values()
    world.simulator.model.embed = lambda texts: prompts.extend(texts) or {}
    page.fill("#prompt", "")
    page.locator("#prompt").press_sequentially("<b>pour</b>")
    page.keyboard.press("Enter")
    assert until(page, lambda: prompts == ["<b>pour</b>"])
    page.reload()
    expect(page.locator("#prompt")).to_have_value("<b>pour</b>")
    expect(page.locator("#pause")).to_have_text("Pause")
