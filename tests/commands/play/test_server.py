"""The player's server, through a real socket."""

import threading
import time

import aiohttp
import numpy as np
import pytest

from litloom.commands.play.stream import MESSAGE_BYTES, UNACKNOWLEDGED
from litloom.lit_models import Simulator
from litloom.lit_models.world.weights.bundle import start_video
from support.data import decode_video
from support.hand import hand_frame
from support.player import Client, Relay, bar, pixels, png, serving, settle, turning_simulator
from support.running import litloom, wait_until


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


def test_a_fault_of_the_model_is_shown_and_pauses_the_world(tab, monkeypatch, capsys):
    monkeypatch.setattr(Simulator, "step", lambda *_: 1 / 0)
    tab.send(type="input", id=1, keys=["w"])
    assert "ZeroDivisionError" in tab.next("error")["text"]
    assert tab.next("state")["paused"]
    assert "Traceback" in capsys.readouterr().err
    tab.send(type="input", id=2, keys=[])
    tab.send(type="reset")
    assert tab.picture().shape == (32, 32, 3)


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
            true = [hand_frame(start.episode, row) for row in range(0, 20, rows)]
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
