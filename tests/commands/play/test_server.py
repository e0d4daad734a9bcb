"""The player's server, through a real socket."""

import re
import signal
import socket
import threading
import time
import urllib.request
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import aiohttp
import numpy as np
import pytest
from aiohttp import web
from PIL import Image

from litloom.commands.play import recording
from litloom.commands.play.access import Access
from litloom.commands.play.server import PAGE
from litloom.commands.play.stream import MESSAGE_BYTES, UNACKNOWLEDGED
from litloom.lit_models import Simulator
from litloom.lit_models.world.weights.bundle import start_video
from support.data import decode_video
from support.hand import hand_frame
from support.player import Client, Relay, bar, pixels, png, serving, turning_simulator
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


def test_a_pause_just_after_choosing_a_start_holds_and_the_start_is_shown(server, tab):
    tab.run(server.thread.turn.acquire())  # The model is busy with another tab.
    tab.send(type="reset", start=1)
    tab.send(type="pause", paused=True)
    settle(tab)
    server.loop.call_soon_threadsafe(server.thread.turn.release)
    assert tab.next("picture")["given"]
    assert (tab.state["start"], tab.state["paused"]) == (1, True)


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
    assert tab.upload(png(bar()))[0] == 202
    own = tab.picture()
    with Client(server) as second, Client(server) as third:
        assert np.abs(second.connect().picture().astype(int) - own).mean() > 20
        assert "--max-tabs" in third.connect(expected="full").hello["text"]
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


def png_header(width, height):
    """The beginning of a PNG of this size."""
    chunk = b"IHDR" + width.to_bytes(4) + height.to_bytes(4) + png(bar())[24:29]
    return png(bar())[:12] + chunk + zlib.crc32(chunk).to_bytes(4) + png(bar())[33:]


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
def test_a_bad_upload_gets_one_plain_sentence_and_changes_nothing(tab):
    tab.send(type="pause", paused=True)
    settle(tab)
    causes = {
        "The file is not a picture": [
            b"",
            b"<svg/>",
            b"P1 is the first point",
            b"BMW, Audi and Fiat are makers of cars",
        ],
        "The picture is damaged": [png(bar())[:60], b"P1 2 2 and so on"],
        "The picture has more than 50 megapixels": [png_header(side, side) for side in (7072, 10_000, 14_143)],
        "The file is larger than 16 MiB": [bytes(16 * 2**20 + 1)],
    }
    for cause, contents in causes.items():
        for content in contents:
            status, text = tab.upload(content)
            assert status in (400, 413)
            assert re.fullmatch(rf"{cause}[\w ,]*\.", text)
    settle(tab)
    assert (tab.state["start"], tab.state["paused"]) == (0, True)


def test_an_upload_that_is_cut_off_prints_nothing(server, tab, caplog, monkeypatch):
    reads, read = [], web.Request.read
    monkeypatch.setattr(web.Request, "read", lambda request: reads.append(request.task) or read(request))
    head = f"POST /upload?world={tab.hello['world']} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(head.encode() + png(bar()))
        wait_until(lambda: reads)
    wait_until(reads[0].done)
    assert not caplog.records
    assert tab.upload(png(bar()))[0] == 202


def test_a_model_of_several_cameras_starts_from_a_picture_of_each(rooms_model):
    simulator = turning_simulator(rooms_model)
    simulator.model.origin = simulator._origin = replace(simulator.model.origin, views=["top", "wrist"])
    white = np.full((48, 64, 3), 255, np.uint8)
    with serving(simulator, rooms_model) as server, Client(server) as tab:
        tab.connect().picture()
        assert tab.upload(png(white)) == (400, "This model sees 2 cameras, so upload a picture for each of them.")
        assert tab.upload(png(white), view="side")[0] == 400
        assert tab.upload(png(white), view="wrist")[0] == tab.upload(png(bar()), view="top")[0] == 202
        assert np.abs(tab.picture().astype(int) - simulator.reset({"top": bar(), "wrist": white})).mean() < 3


def test_a_fault_of_the_model_is_shown_and_pauses_the_world(tab, monkeypatch, capsys):
    monkeypatch.setattr(Simulator, "step", lambda *_: 1 / 0)
    tab.send(type="input", id=1, keys=["w"])
    assert "ZeroDivisionError" in tab.next("error")["text"]
    assert tab.next("state")["paused"]
    assert "Traceback" in capsys.readouterr().err
    tab.send(type="input", id=2, keys=[])
    tab.send(type="reset")
    assert tab.picture().shape == (32, 32, 3)


def saved(tab, **query):
    status, content = tab.request("GET", "/walk.mp4", params={"world": tab.hello["world"]} | query)
    assert status == 200
    Path("walk.mp4").write_bytes(content)
    return decode_video("walk.mp4")


def tap(tab, key):
    """Take one step."""
    tab.send(type="input", id=1, keys=[key])
    tab.send(type="input", id=1, keys=[])
    return tab.picture()


def test_the_walk_is_saved_from_its_last_reset_and_up_to_a_limit(tab, monkeypatch):
    tab.upload(png(bar()))
    tab.picture()
    for _ in range(3):
        tap(tab, "right")
    assert len(video := saved(tab)) >= 4
    assert video[0][128, 128].min() > 200 > video[0][128, 20].max()
    monkeypatch.setattr(recording, "RECORDING_BYTES", 3000)
    tab.send(type="input", id=9, keys=["right"])
    while not tab.state["recording_is_full"]:
        tab.picture()
    assert tab.request("GET", "/walk.mp4?world=../../etc")[0] == 404


def test_a_reset_loses_no_walk_whether_its_save_is_waiting_late_or_forgotten(server, tab):
    (world,) = server.worlds.values()
    tap(tab, "right")
    tap(tab, "right")
    tab.send(type="pause", paused=True)
    settle(tab)
    wait_until(lambda: not server.thread.turn.locked())
    walk = tab.state["walk"]
    frames = world.recordings.current.frames

    def reset():
        tab.send(type="reset")
        while not tab.next("picture").get("given"):
            pass

    tab.run(server.saving.acquire())  # Another tab is saving.
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(saved, tab)
        wait_until(lambda: server.saving._waiters)
        reset()
        reset()
        server.loop.call_soon_threadsafe(server.saving.release)
        assert len(waiting.result()) == frames >= 3
    assert len(saved(tab)) == frames
    assert tab.state["walk_is_over"]
    tap(tab, "left")
    assert len(saved(tab, walk=walk)) == frames
    assert tab.state["walk"] != walk


@pytest.mark.parametrize("way", ["cut", "reload"])
def test_a_waiting_tab_gets_a_place_only_when_its_reservation_is_over(server, tab, way):
    with Relay(server) as relay, Client(relay) as second, Client(server) as waiting:
        world = second.connect().hello["world"]

        def leave():
            if way == "cut":
                relay.cut()
            else:
                second.run(second.socket.close(code=aiohttp.WSCloseCode.GOING_AWAY))
            wait_until(lambda: world in server.reserved_until)

        leave()
        assert server.reserved_until[world] > time.monotonic() + 5
        assert "unless it comes back" in waiting.connect(expected="full").hello["text"]
        assert second.connect(world).hello["world"] == world
        leave()
        server.reserved_until[world] = 0
        waiting.connect()
        assert set(server.worlds) == {tab.hello["world"], waiting.hello["world"]}


def test_a_reconnected_page_holds_no_key(server, tab):
    (world,) = server.worlds.values()
    tab.send(type="input", id=1, keys=["left"])
    tab.picture()
    tab.connect(world.id)
    assert not world.has_work()
    tab.send(type="ping")
    assert tab.next("pong") == {"type": "pong"}


@pytest.mark.parametrize("given", ["proxy.test:8443", "https://Proxy.test:8443/play/", "proxy.test.:8443"])
def test_an_allowed_host_may_have_a_port_and_a_proxy_may_change_the_host_header(rooms_model, given):
    access = Access("127.0.0.1", [given, "bücher.test", "[2001:db8::1]:81"])
    with serving(turning_simulator(rooms_model), rooms_model, access=access) as server, Client(server) as tab:

        def status(host, origin):
            return tab.request("POST", f"/check?token={access.token}", headers={"Host": host, "Origin": origin})[0]

        for host in ("proxy.test:8443", "proxy.test", "127.0.0.1:8765"):
            assert status(host, "https://proxy.test:8443") == 204
            assert status(host, "https://proxy.test:9000") == status(host, "https://other.test:8443") == 403
        assert (
            status("localhost", "https://xn--bcher-kva.test") == status("localhost", "http://[2001:db8::1]:81") == 204
        )
        assert status("other.test:8443", "https://proxy.test:8443") == 403


def test_other_hosts_origins_and_paths_are_refused(tab):
    assert tab.request("GET", "/")[0] == tab.request("GET", "/", headers={"Host": "localhost:9000"})[0] == 200
    for host in ("example.test", "127.0.0.1.example.test", "192.0.2.1", "[", socket.gethostname() + ".test"):
        assert tab.request("GET", "/", headers={"Host": host})[0] == 403
    for origin in ("http://example.test", "null", "http://127.0.0.1:1"):
        assert tab.request("POST", f"/upload?world={tab.hello['world']}", headers={"Origin": origin})[0] == 403
        with pytest.raises(aiohttp.WSServerHandshakeError):
            tab.connect(origin=origin)
    assert {tab.request("GET", path)[0] for path in ("/page/index.html", "/%2e%2e/server.py", "/server.py")} == {404}
    pages = b"".join(tab.request("GET", path)[1] for path in PAGE)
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
    stored = decode_video(start_video(robot_demo / "model", start.episode))
    with serving(simulator, robot_demo / "model", fps=20) as server, Client(server) as tab:
        sliders = tab.connect().hello["sliders"]
        assert [[own["low"] for own in sliders], [own["high"] for own in sliders]] == np.array(
            simulator.action_reader.range
        ).tolist()
        held_out = simulator.model.origin.held_out
        assert [own["episode"] for own in tab.hello["starts"] if own["held_out"]] == held_out
        assert len(tab.hello["starts"]) > len(held_out)
        tab.picture()
        assert not actions
        tab.send(type="replay")
        for step in range(3):
            message = tab.next("picture")
            assert message["replay"] == pytest.approx(
                {"seconds": step * rows / 30, "duration": len(start.actions) / 30}
            )
            true = [Image.fromarray(hand_frame(start.episode, row)).resize((32, 24)) for row in range(0, 20, rows)]
            assert np.abs(pixels(message["truth"]).astype(int) - true).mean(axis=(1, 2, 3)).argmin() == step
            assert np.abs(pixels(message["truth"]).astype(int) - stored[step]).mean() < 4
        np.testing.assert_array_equal(np.concatenate(actions[:2]), start.actions[: 2 * rows])
        tab.send(type="input", id=5, values=[0.25, 1e9, 1])
        while (message := tab.next("picture"))["input"] != 5:
            pass
        assert "truth" not in message
        assert actions[-1]["action"].tolist() == [0.25, sliders[1]["maximum"], 1]


def test_a_checkpoint_takes_its_starts_and_tasks_from_the_cache(narrow_wan, monkeypatch):
    run = "--data.path", narrow_wan / "vectors", "--trainer.max_steps", 1, "--trainer.limit_val_batches", 0
    run += "--data.test_fraction", 0
    assert litloom("fit", "--config", "world/tiny", *run, "--trainer.default_root_dir", "run") == 0
    path, prompts, step = "run/checkpoints/last.ckpt", [], Simulator.step
    monkeypatch.setattr(Simulator, "step", lambda *args: prompts.append(args[2]) or step(*args))
    with serving(Simulator.from_pretrained(path), path) as server, Client(server) as tab:
        tab.connect().picture()
        assert len(tab.hello["starts"]) == 4
        assert tab.state["prompt"] in tab.hello["tasks"]
        tab.send(type="prompt", text="x" * 2001)
        assert "limit is 2,000" in tab.next("error")["text"]
        monkeypatch.setitem(server.model.simulator.model.hparams, "caption_dropout", 0)
        tab.send(type="prompt", text=" ")
        assert "Give a prompt in the box" in tab.next("error")["text"]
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
    for host in ("", "*.test", "a.test,b.test", "proxy.test:port"):
        assert "--allow-host is" in refused("play", "--ckpt", rooms_model, "--allow-host", host)
    assert "video_vae" in refused("play", "--ckpt", vae, "--port", 0)
