"""The player's server, through a real socket."""

import re
import signal
import socket
import threading
import time
import urllib.request
from pathlib import Path

import aiohttp
import numpy as np
import pytest
from PIL import Image

from litloom.commands.player import recording
from litloom.commands.player.access import Access
from litloom.commands.player.stream import MESSAGE_BYTES, UNACKNOWLEDGED
from litloom.lit_models import Simulator
from support.data import decode_video
from support.hand import hand_frame
from support.player import Client, bar, pixels, png, serving, turning_simulator
from support.running import LITLOOM, litloom, program, wait_until


@pytest.fixture
def server(rooms_model):
    with serving(turning_simulator(rooms_model), rooms_model, max_tabs=2) as server:
        yield server


@pytest.fixture
def tab(server):
    with Client(server) as client:
        client.connect().picture()
        yield client


@pytest.fixture
def actions(monkeypatch):
    """Every action that is stepped. A step waits for `actions.gate`."""

    class Actions(list):
        gate = threading.Semaphore(1000)

    taken, step = Actions(), Simulator.step

    def noted(self, action, prompt):
        taken.append(action)
        assert taken.gate.acquire(timeout=30)
        return step(self, action, prompt)

    monkeypatch.setattr(Simulator, "step", noted)
    return taken


def settle(tab):
    """Wait until the server has read all that was sent."""
    tab.send(type="?")
    tab.next("error")


def test_the_pictures_are_the_simulators(tab, rooms_model):
    simulator = turning_simulator(rooms_model)
    simulator.reset(simulator.starts[0])
    tab.send(type="input", id=7, keys=["w", "left"])
    for _ in range(3):
        message = tab.next("picture")
        assert message["input"] == 7
        assert np.abs(pixels(message["image"]).astype(int) - simulator.step("w+left")[0]).mean() < 2


def test_a_slow_model_skips_old_keys_and_a_short_tap_counts_once(tab, actions):
    actions.gate = threading.Semaphore(0)
    tab.send(type="input", id=1, keys=["w"])
    wait_until(lambda: actions)
    for number, keys in enumerate([[], ["left"], [], ["s"], [], ["right"], []], 2):
        tab.send(type="input", id=number, keys=keys)
    settle(tab)
    actions.gate.release(10)
    assert [tab.next("picture")["input"] for _ in range(2)] == [1, 8]
    time.sleep(0.2)
    assert actions == [{"camera": 9}, {"camera": 1}]


def test_a_tap_counts_while_another_key_is_held(tab, actions):
    actions.gate = threading.Semaphore(0)
    tab.send(type="input", id=1, keys=["w"])
    wait_until(lambda: actions)
    tab.send(type="input", id=2, keys=["w", "left"])
    tab.send(type="input", id=3, keys=["w"])
    settle(tab)
    actions.gate.release(1000)
    assert wait_until(lambda: len(actions) > 2)
    assert actions[:3] == [{"camera": 9}, {"camera": 11}, {"camera": 9}]


def test_pausing_holds_the_pictures_of_a_step_that_has_begun(server, tab, actions):
    actions.gate = threading.Semaphore(0)
    tab.send(type="input", id=1, keys=["w"])
    wait_until(lambda: actions)
    tab.send(type="pause", paused=True)
    settle(tab)
    actions.gate.release(1000)
    (stream,) = server.streams.values()
    assert wait_until(lambda: stream.queue)
    time.sleep(0.1)
    assert stream.sent == 1


def test_a_page_that_draws_nothing_stops_the_world_and_pausing_does_too(tab, actions):
    tab.send(type="input", id=1, keys=["left"])
    last = [tab.next("picture", acknowledge=False) for _ in range(UNACKNOWLEDGED)][-1]
    time.sleep(0.3)
    assert (count := len(actions)) <= UNACKNOWLEDGED + 2
    tab.send(type="pause", paused=True)
    tab.send(type="shown", number=last["number"])
    settle(tab)
    time.sleep(0.2)
    assert len(actions) == count
    tab.send(type="pause", paused=False)
    assert wait_until(lambda: len(actions) > count)


def test_tabs_have_their_own_worlds_up_to_the_limit_and_find_them_again(server, tab):
    assert tab.upload(png(bar())) == 202
    own = tab.picture()
    with Client(server) as second, Client(server) as third:
        assert np.abs(second.connect().picture().astype(int) - own).mean() > 20
        assert "--max-tabs" in third.connect(expected="error").hello["text"]
        assert np.array_equal(third.connect(tab.hello["world"]).picture(), own)
        assert tab.close_code() == 4001
        second.run(second.socket.close())
        wait_until(lambda: len(server.streams) == 1)
        assert tab.connect().hello["world"] not in (second.hello["world"], third.hello["world"])
        assert len(server.worlds) == 2


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[" * 20_000,
        "[]",
        '{"type": {}}',
        '{"type": "input", "id": 1, "keys": ["up"]}',
        '{"type": "input", "id": 1, "keys": [["w"]]}',
        '{"type": "input", "id": 1, "keys": "w"}',
        '{"type": "input", "id": 1, "values": [NaN]}',
        '{"type": "reset", "start": -1}',
        '{"type": "reset", "start": "/etc/passwd"}',
        '{"type": "prompt", "text": "a model without text"}',
    ],
    ids=lambda text: text[:50],
)
def test_a_bad_message_gets_an_error_and_the_world_goes_on(tab, text):
    tab.run(tab.socket.send_str(text))
    assert tab.next("error")["text"]
    tab.send(type="input", id=2, keys=["left"])
    assert tab.next("picture")["input"] == 2


def test_a_message_past_the_limit_closes_the_socket_but_not_the_world(tab):
    tab.run(tab.socket.send_str(" " * (MESSAGE_BYTES + 1)))
    assert tab.close_code() == 1009
    assert tab.hello["world"] == tab.connect(tab.hello["world"]).hello["world"]


def test_bad_uploads_are_named_and_change_nothing(tab):
    Image.new("1", (8000, 8000)).save("huge.png")
    tab.send(type="pause", paused=True)
    settle(tab)
    for content, cause in (
        (b"<svg/>", "(its format is not known)"),
        (png(bar())[:60], "damaged"),
        (Path("huge.png").read_bytes(), "8000×8000"),
    ):
        assert tab.upload(content) == 202
        assert cause in tab.next("error")["text"]
    assert tab.upload(bytes(16 * 2**20 + 1)) == 413
    assert (tab.state["start"], tab.state["paused"]) == (0, True)


def test_a_fault_of_the_model_is_shown_and_pauses_the_world(tab, monkeypatch, capsys):
    monkeypatch.setattr(Simulator, "step", lambda *_: 1 / 0)
    tab.send(type="input", id=1, keys=["w"])
    assert "ZeroDivisionError" in tab.next("error")["text"]
    assert tab.next("state")["paused"]
    assert "Traceback" in capsys.readouterr().err
    tab.send(type="reset")
    assert tab.picture().shape == (32, 32, 3)


def test_the_walk_is_saved_from_its_last_reset_and_up_to_a_limit(tab, monkeypatch):
    def saved():
        status, content = tab.request("GET", f"/walk.mp4?world={tab.hello['world']}")
        Path("walk.mp4").write_bytes(content)
        return decode_video("walk.mp4") if status == 200 else status

    tab.upload(png(bar()))
    tab.picture()
    for number in range(3):
        tab.send(type="input", id=number, keys=["right"])
        tab.send(type="input", id=number, keys=[])
        tab.picture()
    assert len(video := saved()) >= 4
    assert video[0][128, 128].min() > 200 > video[0][128, 20].max()
    monkeypatch.setattr(recording, "RECORDING_BYTES", 3000)
    tab.send(type="input", id=9, keys=["right"])
    while not tab.state["recording_is_full"]:
        tab.picture()
    assert tab.request("GET", "/walk.mp4?world=../../etc")[0] == 404


def test_other_hosts_origins_and_paths_are_refused(tab):
    assert tab.request("GET", "/")[0] == tab.request("GET", "/", headers={"Host": "localhost:9000"})[0] == 200
    for host in ("example.test", "127.0.0.1.example.test", "192.0.2.1", "[", socket.gethostname() + ".test"):
        assert tab.request("GET", "/", headers={"Host": host})[0] == 403
    for origin in ("http://example.test", "null", "http://127.0.0.1:1"):
        assert tab.request("POST", f"/upload?world={tab.hello['world']}", headers={"Origin": origin})[0] == 403
        with pytest.raises(aiohttp.WSServerHandshakeError):
            tab.connect(origin=origin)
    assert {tab.request("GET", path)[0] for path in ("/page/index.html", "/%2e%2e/server.py", "/server.py")} == {404}
    pages = b"".join(tab.request("GET", path)[1] for path in ("/", "/player.js", "/player.css"))
    assert not re.search(rb"https?://|innerHTML", pages)


def test_beyond_the_loopback_address_every_route_needs_the_token(rooms_model):
    access = Access("0.0.0.0", ["Proxy.test"])
    with serving(turning_simulator(rooms_model), rooms_model, access=access) as server, Client(server) as tab:
        paths = "/", "/player.js", "/ws", "/walk.mp4", "/?token=wrong", "/?token=é", "/?token="
        assert {tab.request("GET", path)[0] for path in paths} == {403}
        for host, status in (("example.test", 403), ("192.0.2.1:80", 200), ("proxy.test", 200)):
            assert tab.request("GET", f"/?token={access.token}", headers={"Host": host})[0] == status
        assert tab.connect().picture().any()  # By the cookie.


def test_a_robot_replays_beside_the_truth_until_a_slider_moves(robot_demo, actions):
    simulator = Simulator.from_pretrained(robot_demo / "model")
    start, rows = simulator.starts[0], simulator.rows_per_step
    with serving(simulator, robot_demo / "model", fps=20) as server, Client(server) as tab:
        sliders = tab.connect().hello["sliders"]
        assert [[own["low"] for own in sliders], [own["high"] for own in sliders]] == np.array(
            simulator.action_reader.range
        ).tolist()
        tab.picture()
        assert not actions
        tab.send(type="replay")
        for step in range(3):
            true = np.asarray(Image.fromarray(hand_frame(start.episode, step * rows)).resize((32, 24)))
            assert np.abs(pixels(tab.next("picture")["truth"]).astype(int) - true).mean() < 4
        np.testing.assert_array_equal(np.concatenate(actions[:2]), start.actions[: 2 * rows])
        tab.send(type="input", id=5, values=[0.25, 1e9, 1])
        while (message := tab.next("picture"))["input"] != 5:
            pass
        assert "truth" not in message
        assert actions[-1]["action"].tolist() == [0.25, sliders[1]["high"], 1]


def test_a_checkpoint_takes_its_starts_and_tasks_from_the_cache(narrow_wan, monkeypatch):
    run = "--data.path", narrow_wan / "vectors", "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
    assert litloom("fit", "--config", "world/tiny", *run, "--trainer.default_root_dir", "run") == 0
    path, prompts, step = "run/checkpoints/last.ckpt", [], Simulator.step
    monkeypatch.setattr(Simulator, "step", lambda *args: prompts.append(args[2]) or step(*args))
    with serving(Simulator.from_pretrained(path), path) as server, Client(server) as tab:
        tab.connect().picture()
        assert len(tab.hello["starts"]) == 4
        assert tab.state["prompt"] in tab.hello["tasks"]
        tab.send(type="prompt", text="x" * 2001)
        assert "limit is 2,000" in tab.next("error")["text"]
        tab.send(type="prompt", text="pick the café")
        tab.send(type="input", id=1, values=tab.state["values"])
        while len(prompts) < 2:
            tab.picture()
        assert prompts[:2] == ["pick the café", None]


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGTERM, 143), pytest.param(signal.SIGINT, 0, marks=pytest.mark.slow)]
)
def test_the_command_prints_its_address_and_ends_on_a_signal(rooms_model, sent, status):
    with program(*LITLOOM, "play", "--ckpt", rooms_model, "--port", 0) as job:
        assert wait_until(lambda: "Ctrl-C" in Path("output.txt").read_text(), lambda: job.poll() is None)
        address = re.search(r"http://127\.0\.0\.1:\d+/\s", Path("output.txt").read_text())[0].strip()
        assert b"litloom play" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read()
        job.send_signal(sent)
        assert job.wait(30) == status
    assert "Traceback" not in Path("output.txt").read_text()


def test_mistakes_are_named(refused, rooms_model, vae):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refused("play", "--ckpt", rooms_model, "--port", taken.getsockname()[1])
    assert "--fps" in refused("play", "--ckpt", rooms_model, "--fps", "nan")
    assert "video_vae" in refused("play", "--ckpt", vae, "--port", 0)
