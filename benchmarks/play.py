"""`litloom play` through its real socket, at 160×320 with the demo's networks: speed, delay and memory.

The client decodes every picture, as a page does. The peer is the same `Simulator` stepped with no server.
"""

import asyncio
import base64
import io
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import cycle, islice
from pathlib import Path

import aiohttp
import numpy as np
from measure import DEVICE, NO_VALIDATION, real_or_tiny, rounded, seconds
from PIL import Image

from litloom.cli import main as litloom
from litloom.lit_models import Simulator

STEPS = real_or_tiny(100, 4)
KEY_PRESSES = real_or_tiny(40, 2)
WARM_UP_PICTURES = real_or_tiny(40, 2)
PACED_PICTURES = real_or_tiny(100, 2)
PICTURE_SIZE = real_or_tiny(("--height", 160, "--width", 320), ("--height", 32, "--width", 32))


def build(work: Path) -> Path:
    """The presets' networks at their full size. What they have learnt does not change their speed."""
    short = "--trainer.max_steps", 2, *NO_VALIDATION, "--trainer.default_root_dir"
    litloom(["fit", "--config", "video_vae/demo", "--data.room_episodes", 4, *short, work / "vae"])
    pictures = "--episodes", "0-7", "--mode", "clip", *PICTURE_SIZE, "--out", work / "cache"
    litloom(["cache", "--what", "latents", "--vae", work / "vae/checkpoints/last.ckpt", *pictures])
    # Nothing is held out for validation, since the player ignores a command that no training episode has.
    data = "--data.path", work / "cache", "--data.batch_size", 2, "--data.val_fraction", 0
    litloom(["fit", "--config", "world/play", *data, *short, work / "world"])
    litloom(["export", "--ckpt", work / "world/checkpoints/last.ckpt", "--out", work / "model", "--footage"])
    return work / "model"


class Tab:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, pid: int) -> None:
        self.socket = socket
        self.pid = pid
        self.inputs = 0

    async def hold(self, key: str) -> int:
        self.inputs += 1
        await self.socket.send_json({"type": "input", "id": self.inputs, "keys": [key]})
        return self.inputs

    async def picture(self) -> dict:
        while True:
            message = await self.socket.receive_json()
            assert message["type"] != "error", message
            if message["type"] == "picture":
                break
        _, _, encoded = message["image"].partition(",")
        Image.open(io.BytesIO(base64.b64decode(encoded))).load()
        await self.socket.send_json({"type": "shown", "number": message["number"]})
        return message

    async def rate(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            await self.picture()
        return count / (time.perf_counter() - start)

    async def delays(self) -> list[float]:
        """The key changes at random moments while the camera is moving, which is slower than from standing still."""
        found = []
        rng = random.Random(0)
        for key in islice(cycle(["right", "left"]), KEY_PRESSES):
            watching = asyncio.create_task(self.rate(10**9))
            await asyncio.sleep(rng.uniform(0.2, 0.5))
            watching.cancel()
            await asyncio.wait([watching])
            start = time.perf_counter()
            number = await self.hold(key)
            picture = await self.picture()
            while picture["input"] != number:
                picture = await self.picture()
            found.append(1000 * (time.perf_counter() - start))
        return found

    def resident_kib(self) -> int:
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(self.pid)]))


@asynccontextmanager
async def playing(model: Path, *flags: str) -> AsyncIterator[Tab]:
    command = sys.executable, "-m", "litloom", "play", "--ckpt", model, "--port", "0", *flags
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            async with aiohttp.ClientSession() as client, client.ws_connect(f"{address}ws") as socket:
                tab = Tab(socket, server.pid)
                await tab.picture()
                await tab.hold("left")
                await tab.rate(WARM_UP_PICTURES)
                yield tab
        finally:
            server.terminate()


def fps_without_server(simulator: Simulator) -> float:
    steps = STEPS // 4

    def turn_left() -> None:
        for _ in range(steps):
            simulator.step("left")

    simulator.reset(simulator.starts[0])
    return steps * simulator.pictures_per_chunk / seconds(turn_left, repeats=2)


async def measure(model: Path) -> dict[str, float]:
    simulator = Simulator.from_pretrained(model, DEVICE)
    alone = fps_without_server(simulator)
    pictures = STEPS * simulator.pictures_per_chunk
    figures = {}
    async with playing(model, "--fps", "0") as tab:
        figures["fps"] = await tab.rate(pictures)
        figures["fps_over_simulator"] = figures["fps"] / alone
        early = tab.resident_kib()
        await tab.rate(9 * pictures)
        figures["memory_growth"] = tab.resident_kib() / early
        figures["unthrottled_latency_ms"] = np.median(await tab.delays())
    async with playing(model) as tab:
        figures["paced_fps"] = await tab.rate(PACED_PICTURES)
        delays = await tab.delays()
    figures["latency_ms"] = np.median(delays)
    figures["latency_ms_p95"] = np.percentile(delays, 95)
    return figures


def main(work: Path) -> None:
    model = build(work)
    figures = asyncio.run(measure(model))
    print(json.dumps({"device": DEVICE.type, **rounded(figures)}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
