"""Saving a walk as a video."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from litloom.commands.play import recording
from support.data import decode_video
from support.player import bar, png, settle
from support.running import wait_until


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
