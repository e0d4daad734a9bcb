"""`litloom play`'s server in a thread on the loopback address, a client for it, and models to play."""

import asyncio
import base64
import io
import json
import shutil
import threading
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import aiohttp
import numpy as np
import torch
from aiohttp import web
from PIL import Image

from litloom.commands.play.access import Access
from litloom.commands.play.model import ServedModel
from litloom.commands.play.server import Server
from litloom.lit_models import Simulator
from support.running import litloom

SMALL_ROOMS = "--config", "world/rooms", "--model.network.width", 8, "--model.network.depth_width", 4
SMALL_ROOMS += "--data.room_episodes", 6, "--data.batch_size", 2, "--data.val_clip_frames", 4
SMALL_ROOMS += "--data.val_fraction", 0.2, "--data.test_fraction", 0, "--model.perceptual", "none"
RELEASED_ROBOT = Path(__file__).parents[1] / "released/v1_0.2/robot/demo/model"
"""An export of the tiny demo on `hand_robot`, with footage. Its data set and its cache are gone."""


def rooms_export(folder):
    run = "--trainer.default_root_dir", folder / "run", "--trainer.max_steps", 1, "--trainer.val_check_interval", 1
    assert litloom("fit", *SMALL_ROOMS, *run, "--trainer.limit_val_batches", 0) == 0
    assert (
        litloom("export", "--ckpt", folder / "run/checkpoints/last.ckpt", "--out", folder / "model", "--footage") == 0
    )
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


def without_starts(export):
    """A copy of an export that holds no footage, and whose cache is gone."""
    copy = shutil.copytree(export, Path("bare"), ignore=shutil.ignore_patterns("starts.safetensors", "videos"))
    config = json.loads((copy / "config.json").read_text())
    config["litloom"]["origin"] |= {"cache": "/gone", "dataset_root": "/gone"}
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def as_game(simulator, names):
    """Give a robot's simulator the names and the statistics of one-hot actions."""
    width = simulator.action_reader.width
    simulator.model.origin = replace(simulator.model.origin, action_names=names)
    simulator.action_reader.range = np.zeros(width, np.float32), np.ones(width, np.float32)
    simulator.model.normalizer.action_mean.fill_(1 / width)
    simulator.model.normalizer.action_std.fill_((width - 1) ** 0.5 / width)
    return simulator


def run_in(loop, awaitable):
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, 60), loop).result()


async def _end_other_tasks():
    """Cancel what is left in a loop, as `asyncio.run` does."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def serving(simulator, path, fps=0, max_tabs=4, access=None):
    """The `Server`, whose `url` is where it listens."""
    server = Server(ServedModel(simulator, Path(path)), access or Access("127.0.0.1"), fps, max_tabs)
    runner = web.AppRunner(server.app, shutdown_timeout=1)
    server.loop = loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        run_in(loop, runner.setup())
        run_in(loop, web.TCPSite(runner, "127.0.0.1", 0).start())
        server.port = runner.addresses[0][1]
        server.url = f"http://127.0.0.1:{server.port}"
        yield server
    finally:
        run_in(loop, runner.cleanup())
        asyncio.run_coroutine_threadsafe(_end_other_tasks(), loop).result(60)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Relay:
    """A network between a client and the server. While it is `silent`, its connections pass nothing and never end."""

    def __init__(self, server):
        self.server = server
        self.loop = server.loop
        self.silent = False
        self._writers = []
        self._tasks = []
        self._listener = run_in(self.loop, asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.loop.call_soon_threadsafe(self._listener.close)
        self.cut()

    def cut(self):
        """End every connection, without a closing handshake."""

        async def abort():
            for writer in self._writers:
                writer.transport.abort()
            self._writers.clear()
            await asyncio.gather(*self._tasks)

        run_in(self.loop, abort())

    async def _serve(self, client_reader, client_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        self._writers += [client_writer, writer]
        self._tasks.append(asyncio.gather(self._pass(client_reader, writer), self._pass(reader, client_writer)))

    async def _pass(self, reader, writer):
        is_dead = False
        with suppress(ConnectionError):
            while data := await reader.read(2**16):
                is_dead |= self.silent
                if not is_dead:
                    writer.write(data)
        if not is_dead:
            writer.close()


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
        return run_in(self.loop, awaitable)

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

    def upload(self, content, **query):
        """The status and the text of the answer."""
        status, text = self.request(
            "POST", "/upload", params={"world": self.hello["world"]} | query, data=io.BytesIO(content)
        )
        return status, text.decode()


def settle(tab):
    """Wait until the server has read all that was sent."""
    tab.send(type="?")
    tab.next("error")
