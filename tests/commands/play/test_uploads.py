"""Uploading a picture to start from."""

import re
import socket
import zlib
from dataclasses import replace

import numpy as np
import pytest
from aiohttp import web

from litloom.lit_models.world.rendering.renderer import Renderer, tiled
from support.player import Client, bar, png, serving, settle, turning_simulator
from support.running import wait_until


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
    simulator.model.origin = replace(simulator.model.origin, views=["top", "wrist"], camera_sizes=None)
    simulator.starts = [start.with_cameras(None) for start in simulator.starts]
    simulator.renderer = Renderer.of(simulator.model.origin, {})
    white = np.full((48, 64, 3), 255, np.uint8)
    with serving(simulator, rooms_model) as server, Client(server) as tab:
        tab.connect().picture()
        assert tab.upload(png(white)) == (400, "This model sees 2 cameras, so upload a picture for each of them.")
        assert tab.upload(png(white), view="side")[0] == 400
        assert tab.upload(png(white), view="wrist")[0] == tab.upload(png(bar()), view="top")[0] == 202
        assert np.abs(tab.picture().astype(int) - tiled([bar(), white])).mean() < 3
