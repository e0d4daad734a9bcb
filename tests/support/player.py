"""`litloom play`'s server in a thread on the loopback address, a client for it, and models to play."""

import asyncio
import base64
import io
import threading
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import numpy as np
import torch
from aiohttp import web
from PIL import Image

from litloom.commands.player.access import Access
from litloom.commands.player.model import ServedModel
from litloom.commands.player.server import Server
from litloom.lit_models import Simulator
from support.running import litloom

SMALL_ROOMS = "--config", "world/rooms", "--model.network.width", 8, "--model.network.depth_width", 4
SMALL_ROOMS += "--data.room_episodes", 6, "--data.batch_size", 2, "--data.val_clip_frames", 4
SMALL_ROOMS += "--data.val_fraction", 0.2, "--data.test_fraction", 0, "--model.perceptual", "none"


def rooms_export(folder):
    run = "--trainer.default_root_dir", folder / "run", "--trainer.max_steps", 1, "--trainer.val_check_interval", 1
    assert litloom("fit", *SMALL_ROOMS, *run, "--trainer.limit_val_batches", 0) == 0
    assert litloom("export", "--ckpt", folder / "run/checkpoints/last.ckpt", "--out", folder / "model") == 0
    return folder / "model"


def turning_simulator(export):
    """Its network shows the last frame from the new camera, and so obeys the keys without having learnt anything."""
    simulator = Simulator.from_pretrained(export, steps=1)
    network = simulator.model.network
    with torch.no_grad():
        for parameter in (*network.depth.last.parameters(), *network.mix.last.parameters()):
            parameter.zero_()
        network.mix.last.bias.view(4, -1)[:, 2] = 30
    return simulator


def png(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def bar():
    """A white upright bar in the middle."""
    picture = np.zeros((32, 32, 3), np.uint8)
    picture[:, 12:20] = 255
    return picture


def pixels(url):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGB"))


@contextmanager
def serving(simulator, path, fps=0, max_tabs=4, access=None):
    """The `Server`, whose `url` is where it listens."""
    model, loop = ServedModel(simulator, Path(path)), asyncio.new_event_loop()
    server = Server(model, access or Access("127.0.0.1"), fps, max_tabs)
    runner = web.AppRunner(server.app, shutdown_timeout=1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    server.url, server.loop = f"http://127.0.0.1:{runner.addresses[0][1]}", loop
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Client:
    """What the page does, without a browser, and called like plain functions."""

    def __init__(self, server):
        self.url, self.loop = server.url, server.loop

        async def session():
            return aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))

        self.session, self.state = self.run(session()), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.session.close())

    def run(self, awaitable):
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, 60), self.loop).result()

    def request(self, method, path, **options):
        async def fetch():
            async with self.session.request(method, self.url + path, **options) as response:
                return response.status, await response.read()

        return self.run(fetch())

    def connect(self, world="", expected="hello", **options):
        self.socket = self.run(self.session.ws_connect(f"{self.url}/ws?world={world}", **options))
        self.hello = self.next(expected)
        return self

    def send(self, **message):
        self.run(self.socket.send_json(message))

    def next(self, kind, acknowledge=True):
        """The next message of this type. An error that nobody waits for fails the test."""
        while True:
            message = self.run(self.socket.receive_json())
            self.state = message if message["type"] == "state" else self.state
            if message["type"] == "picture" and acknowledge:
                self.send(type="shown", number=message["number"])
            if message["type"] == kind:
                return message
            assert message["type"] != "error", message

    def close_code(self):
        while (message := self.run(self.socket.receive())).type == aiohttp.WSMsgType.TEXT:
            pass
        return message.data

    def picture(self):
        return pixels(self.next("picture")["image"])

    def upload(self, content):
        return self.request("POST", f"/upload?world={self.hello['world']}", data=io.BytesIO(content))[0]
