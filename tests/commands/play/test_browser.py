"""The player's page, in Chromium."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from litloom.commands.play.access import Access
from litloom.lit_models import Simulator
from litloom.lit_models.core.errors import UserError
from support.data import decode_video
from support.player import (
    RELEASED_ROBOT,
    Relay,
    as_game,
    bar,
    pixels,
    png,
    run_in,
    serving,
    turning_simulator,
    without_starts,
)
from support.running import litloom

PHONE = {"viewport": {"width": 390, "height": 720}, "has_touch": True, "is_mobile": True}
PHONE_SIZES = (390, 720), (320, 568), (720, 390), (568, 320)
OUT_OF_VIEW = """() => [...document.querySelectorAll(".buttons button, #keys button, #picture, #status, #error button")]
  .filter((node) => {
    const box = node.getBoundingClientRect();
    const inside = box.left >= 0 && box.top >= 0 && box.right <= innerWidth && box.bottom <= innerHeight;
    const cut = node.scrollWidth > node.clientWidth + 1 || node.scrollHeight > node.clientHeight + 1;
    const top = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    const onTop = node.id === "picture" || node.contains(top);
    return node.offsetParent && (!inside || cut || !onTop);
  }).map((node) => node.outerHTML)"""
expect.set_options(timeout=30_000)


@pytest.fixture
def server(rooms_model):
    with serving(turning_simulator(rooms_model), rooms_model, fps=8) as server:
        yield server


@pytest.fixture
def robot_server():
    """Its first action's name is markup, and its replays are long."""
    model = shutil.copytree(RELEASED_ROBOT, Path("model"))
    config = json.loads((model / "config.json").read_text())
    config["litloom"]["origin"] |= {"action_names": ["<img src=x>", "y", "grip"]}
    (model / "config.json").write_text(json.dumps(config))
    simulator = Simulator.from_pretrained(model)
    simulator.starts = [start._replace(actions=np.tile(start.actions, (100, 1))) for start in simulator.starts]
    with serving(simulator, model, fps=4) as server:
        yield server


@pytest.fixture
def text_server(narrow_wan):
    short = "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir", "run"
    assert litloom("fit", "--config", "world/tiny", "--data.path", narrow_wan / "vectors", *short) == 0
    with serving(Simulator.from_pretrained(path := "run/checkpoints/last.ckpt"), path) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens an address, and waits until the element `ready` is enabled."""
    faults = []

    def open_page(url, query="", ready="#reset", **device):
        page = browser.new_page(**device)
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url.startswith((url, "data:")) or faults.append(request.url))
        page.goto(url + query)
        expect(page.locator(ready)).to_be_enabled()
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert faults == []


class Finger:
    """Real touch events, which the browser turns into scrolling, taps and pointer events as on a phone."""

    def __init__(self, page):
        self.devtools = page.context.new_cdp_session(page)

    def _send(self, kind, *points):
        points = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(points)]
        self.devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def down(self, *points):
        self._send("touchStart", *points)

    def drag(self, start, end):
        self.down(start)
        for point in np.linspace(start, end, 6)[1:].tolist():
            self._send("touchMove", point)

    def up(self):
        self._send("touchEnd")


def place(locator, across=0.5):
    box = locator.bounding_box()
    return box["x"] + across * box["width"], box["y"] + box["height"] / 2


def assert_all_is_in_view_on_a_phone(page):
    upload(page, b"P1 is no picture")
    expect(page.locator("#error")).to_contain_text("not a picture")
    for width, height in PHONE_SIZES:
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate(OUT_OF_VIEW) == []
        assert page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]") == [width, height]
        assert page.locator("aside").bounding_box()["height"] >= 120
    page.set_viewport_size(PHONE["viewport"])


def drop_connection(server):
    (stream,) = server.streams.values()
    run_in(server.loop, stream.socket.close())
    return stream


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
    stream = drop_connection(server)
    assert until(page, lambda: [one for one in server.streams.values() if one is not stream])
    assert len(server.worlds) == 1

    expect(page.locator("#reset")).to_be_enabled()
    page.click("#starts button >> nth=1")
    expect(page.locator("#save")).to_have_text("Save last")
    with page.expect_download() as download:
        page.click("#save")
    assert len(decode_video(download.value.path())) >= 2

    page.click("#starts button >> nth=0")
    expect(page.locator("#starts button").first).to_have_attribute("aria-pressed", "true")
    page.keyboard.press("Space")
    expect(page.locator("#pause")).to_have_text("Go on")
    # Dvorak's P is where QWERTY has R, and a Russian keyboard has no P.
    devtools = page.context.new_cdp_session(page)
    (world,) = server.worlds.values()
    walk = world.recordings.current
    for key, code, label in (("p", "KeyR", "Pause"), ("\N{CYRILLIC SMALL LETTER ZE}", "KeyP", "Go on")):
        devtools.send("Input.dispatchKeyEvent", {"type": "keyDown", "key": key, "code": code})
        expect(page.locator("#pause")).to_have_text(label)
    assert world.recordings.current is walk


def test_on_a_phone_the_keys_are_in_view_steer_together_and_let_go_at_a_reconnect(server, visit):
    page = visit(server.url, **PHONE)
    finger = Finger(page)
    (world,) = server.worlds.values()
    assert_all_is_in_view_on_a_phone(page)
    assert page.locator("#picture").bounding_box()["height"] > 300

    finger.down(place(page.locator("#keys [value=w]")))
    expect(page.locator("#status")).to_contain_text("A wall is in the way")
    finger.down(place(page.locator("#keys [value=w]")), place(page.locator("#keys [value=right]")))
    assert until(page, lambda: world.steering.keys == ["w", "right"])
    stream = drop_connection(server)
    assert until(page, lambda: [one for one in server.streams.values() if one is not stream])
    expect(page.locator("#reset")).to_be_enabled()
    finger.up()
    page.tap("#reset")
    expect(page.locator("#caption")).to_have_text("Starting picture")
    assert page.locator("#keys .on").count() == 0
    assert not world.steering.is_active


def test_on_a_phone_a_swipe_scrolls_the_sliders_and_a_drag_takes_over_without_moving_them(robot_server, visit):
    page = visit(robot_server.url, **PHONE)
    finger = Finger(page)
    (world,) = robot_server.worlds.values()
    sliders = page.locator("#sliders input")
    expect(page.locator("#sliders span")).to_have_text(["<img src=x>", "y", "grip"])
    expect(page.locator("#starts button").first).to_contain_text("held out")
    page.tap("#replay")
    expect(page.locator("#truth")).to_be_visible()
    expect(page.locator("#progress")).to_contain_text("of 80.0 s")
    assert_all_is_in_view_on_a_phone(page)

    for across, sideways in ((0.1, 0), (0.5, 12), (0.9, -20)):
        page.evaluate("document.querySelector('aside').scrollTop = 0")
        x, y = place(sliders.first, across)
        finger.drag((x, y), (x + sideways, y - 80))
        assert until(page, lambda: page.evaluate("document.querySelector('aside').scrollTop"))
        page.wait_for_timeout(150)  # A finger that rests before it lifts does not fling the list.
        finger.up()
    assert world.state()["replaying"]
    assert world.steering.input == 0

    before = sliders.first.bounding_box()
    finger.drag(place(sliders.first), place(sliders.first, 1.1))
    expect(page.locator("#truth")).to_be_hidden()
    assert sliders.first.bounding_box() == before
    assert until(page, lambda: world.steering.values[0] == pytest.approx(world.model.controls.sliders[0].maximum))
    finger.up()
    assert until(page, lambda: not world.has_work())
    page.touchscreen.tap(*place(sliders.nth(1), 0.01))
    assert until(page, lambda: world.steering.values[1] == world.model.controls.sliders[1].minimum)


def test_a_refused_prompt_stays_text_and_gives_way_to_the_one_in_use(text_server, visit):
    page = visit(text_server.url)
    (world,) = text_server.worlds.values()
    task = page.input_value("#prompt")
    embed = world.simulator.model.embed

    def only_the_task(texts):
        if texts != [task]:
            raise UserError(f"Refused {texts[0]}")
        return embed(texts)

    world.simulator.model.embed = only_the_task
    page.fill("#prompt", "")
    page.locator("#prompt").press_sequentially("<b>pour it</b>")
    page.keyboard.press("Enter")
    expect(page.locator("#error span")).to_have_text("Refused <b>pour it</b>")
    expect(page.locator("#prompt-in-use")).to_have_text(f"In use: {task}")
    expect(page.locator("#pause")).to_have_text("Pause")
    page.click("#reset")
    expect(page.locator("#prompt")).to_have_value(task)
    expect(page.locator("#prompt-in-use")).to_be_hidden()


@pytest.mark.slow
def test_a_mouse_and_the_arrow_keys_move_one_slider(robot_server, visit):
    page = visit(robot_server.url)
    (world,) = robot_server.worlds.values()
    slider = world.model.controls.sliders[0]
    others = world.steering.values[1:]
    page.mouse.move(*place(page.locator("#sliders input").first))
    page.mouse.down()
    page.mouse.move(0, 0)
    assert until(page, lambda: world.recordings.current.frames > 12)
    page.mouse.up()
    assert until(page, lambda: not world.has_work())
    assert world.steering.values == [pytest.approx(slider.minimum), *others]
    for _ in range(10):
        page.keyboard.press("ArrowRight")
    tenth = slider.minimum + (slider.maximum - slider.minimum) / 10
    assert until(page, lambda: world.steering.values == [pytest.approx(tenth), *others])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:There are no starting pictures")
def test_a_game_without_footage_asks_for_a_picture_and_combines_its_keys(visit, monkeypatch):
    path = without_starts(RELEASED_ROBOT)
    game = as_game(Simulator.from_pretrained(path), ["RIGHT", "FIRE", "RIGHTFIRE"])
    actions, step = [], Simulator.step
    monkeypatch.setattr(Simulator, "step", lambda *args: actions.append(args[1]["action"].tolist()) or step(*args))
    with serving(game, path, fps=8) as server:
        page = visit(server.url, ready="#empty #upload")
        expect(page.locator("#empty")).to_contain_text("without starting pictures")
        with page.expect_file_chooser() as chooser:
            page.click("#upload")
        run_in(server.loop, server._decoding.acquire())
        chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": png(bar())})
        expect(page.get_by_text("Reading the picture")).to_be_visible()
        server.loop.call_soon_threadsafe(server._decoding.release)
        expect(page.locator("#reset")).to_be_enabled()
        expect(page.locator("aside #upload")).to_be_visible()
        page.keyboard.down("ArrowRight")
        page.keyboard.down("Space")
        assert until(page, lambda: actions[-1:] == [[0, 0, 1]])


@pytest.mark.slow
def test_a_silent_network_is_noticed_and_its_tab_keeps_its_world_from_a_waiting_one(rooms_model, visit):
    with serving(turning_simulator(rooms_model), rooms_model, max_tabs=1) as server, Relay(server) as relay:
        page = visit(relay.url)
        (world,) = server.worlds
        waiting = visit(server.url, ready="#error button")
        expect(waiting.locator("#status")).to_contain_text("Waiting for a free place")
        relay.silent = True
        expect(page.locator("#status")).to_contain_text("connection is lost", timeout=8000)
        relay.silent = False
        expect(page.locator("#reset")).to_be_enabled()
        assert list(server.worlds) == [world]
        page.goto("about:blank")
        expect(waiting.locator("#reset")).to_be_enabled()
        expect(waiting.locator("#error")).to_be_hidden()


@pytest.mark.slow
def test_after_a_restart_with_a_new_token_the_page_asks_for_the_new_address_and_stops_trying(rooms_model, visit):
    access = Access("0.0.0.0")
    with serving(turning_simulator(rooms_model), rooms_model, access=access) as server:
        page = visit(server.url, f"/?token={access.token}")
        access.token = "new"
        drop_connection(server)
        expect(page.locator("#error")).to_contain_text("Open the new address")
        attempts = []
        page.on("websocket", attempts.append)
        page.wait_for_timeout(3000)
        assert not attempts
