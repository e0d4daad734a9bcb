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
from pathlib import Path

import aiohttp
import numpy as np
from measure import DEVICE, seconds
from PIL import Image

from litloom.cli import main as litloom
from litloom.lit_models import Simulator

STEPS, KEY_PRESSES = 100, 40


def build(work: Path) -> Path:
    """The presets' networks at their full size. What they have learnt does not change their speed."""
    short = "--trainer.max_steps", 2, "--trainer.limit_val_batches", 0, "--trainer.default_root_dir"
    litloom(["fit", "--config", "video_vae/demo", "--data.room_episodes", 4, *short, work / "vae"])
    pictures = "--episodes", "0-7", "--mode", "clip", "--height", 160, "--width", 320, "--out", work / "cache"
    litloom(["cache", "--what", "latents", "--vae", work / "vae/checkpoints/last.ckpt", *pictures])
    data = "--data.path", work / "cache", "--data.batch_size", 2
    data += "--data.val_fraction", 0  # The player ignores a command that no training episode has.
    litloom(["fit", "--config", "world/play", *data, *short, work / "world"])
    litloom(["export", "--ckpt", work / "world/checkpoints/last.ckpt", "--out", work / "model", "--footage"])
    return work / "model"


class Tab:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, pid: int) -> None:
        self.socket, self.pid, self.inputs = socket, pid, 0

    async def hold(self, key: str) -> int:
        self.inputs += 1
        await self.socket.send_json({"type": "input", "id": self.inputs, "keys": [key]})
        return self.inputs

    async def picture(self) -> dict:
        while (message := await self.socket.receive_json())["type"] != "picture":
            assert message["type"] != "error", message
        Image.open(io.BytesIO(base64.b64decode(message["image"].partition(",")[2]))).load()
        await self.socket.send_json({"type": "shown", "number": message["number"]})
        return message

    async def rate(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            await self.picture()
        return count / (time.perf_counter() - start)

    async def delays(self) -> list[float]:
        """The key changes at random moments while the camera is moving, which is slower than from standing still."""
        found, rng = [], random.Random(0)
        for press in range(KEY_PRESSES):
            watching = asyncio.create_task(self.rate(10**9))
            await asyncio.sleep(rng.uniform(0.2, 0.5))
            watching.cancel()
            await asyncio.wait([watching])
            start, number = time.perf_counter(), await self.hold(("right", "left")[press % 2])
            while (await self.picture())["input"] != number:
                pass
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
                await (tab := Tab(socket, server.pid)).picture()
                await tab.hold("left")
                await tab.rate(40)
                yield tab
        finally:
            server.terminate()


async def measure(model: Path) -> dict[str, float]:
    simulator = Simulator.from_pretrained(model, DEVICE)
    simulator.reset(simulator.starts[0])
    pictures = STEPS * simulator.pictures_per_chunk
    alone = pictures / 4 / seconds(lambda: [simulator.step("left") for _ in range(STEPS // 4)], repeats=2)
    async with playing(model, "--fps", "0") as tab:
        fps, early = await tab.rate(pictures), tab.resident_kib()
        await tab.rate(9 * pictures)
        figures = {"fps": fps, "fps_over_simulator": fps / alone, "memory_growth": tab.resident_kib() / early}
        figures["unthrottled_latency_ms"] = np.median(await tab.delays())
    async with playing(model) as tab:
        figures["paced_fps"], delays = await tab.rate(100), await tab.delays()
    return figures | {"latency_ms": np.median(delays), "latency_ms_p95": np.percentile(delays, 95)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = asyncio.run(measure(build(Path(folder))))
    print(json.dumps({"device": DEVICE.type} | {key: float(f"{value:.4g}") for key, value in found.items()}))
