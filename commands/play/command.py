"""Steer a world model live, in a browser."""

import asyncio
import math
import signal
import socket
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from aiohttp import web
from PIL import Image

from ...lit_models import Simulator
from ...lit_models.core.errors import UserError, require_at_least
from ..calling import command
from ..flag_values import device_flag, dtype_flag, optional_text
from ..flags import Precision
from ..process import SIGTERM_STATUS
from .access import Access
from .model import ServedModel
from .server import Server

DEFAULT_PORT = 8765


@command
def play(
    *,
    ckpt: str | Path,
    fps: float | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    precision: Precision = "32",
    dataset: str | None = None,
    device: str | torch.device | None = None,
    host: str = "127.0.0.1",
    port: int | None = None,
    allow_host: Sequence[str] = (),
    max_tabs: int = 4,
    cache: str | Path | None = None,
    vae: str | Path | None = None,
    text_encoder: str | Path | None = None,
    tokenizer: str | Path | None = None,
) -> None:
    """Steer a world model live, in a browser.

    It prints the page's address, and returns after Ctrl-C.

    Args:
        ckpt: A WorldModel checkpoint or export, or the export's Hub name.
        fps: Frames per second; 0 is unlimited. Default: the training data's rate.
        steps: Denoising steps per chunk. Default: the checkpoint's sampling_steps.
        guidance: The classifier-free guidance scale; 1 disables it. Default: the checkpoint's.
        precision: The precision that the world model runs in.
        dataset: The name of the data set to play, if the model was trained on several.
        device: The device to compute on, such as cpu, cuda:1 or mps. Default: cuda if available, or else cpu.

    Args: The server
        host: The address to listen on; 0.0.0.0 admits other devices, with a token.
        port: The port; 0 picks a free one. Default: 8765 if it is free.
        allow_host: An additional host name to accept, such as a proxy's.
        max_tabs: The maximum number of browser tabs playing at once.

    Args: Files that have moved since training
        cache: The cache to take start frames from.
        vae: The VAE that made the cache.
        text_encoder: The text encoder, for prompts.
        tokenizer: The text encoder's tokenizer.
    """
    device = device_flag(device)
    require_at_least(1, **{"--max-tabs": max_tabs, "--steps": steps})
    if fps is not None and not 0 <= fps < math.inf:
        raise UserError(f"--fps is {fps}; it must be a number of at least 0.")
    if _is_in_event_loop():
        raise UserError("`play` runs an event loop of its own, so it cannot run in a notebook. Use `litloom play`.")
    access = Access(host, allow_host)

    with _listen(host, port) as listener, warnings.catch_warnings():
        # The page refuses such an upload in its own words.
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        simulator = Simulator.from_pretrained(
            ckpt,
            device=device,
            dtype=dtype_flag(precision),
            steps=steps,
            guidance=guidance,
            vae=vae,
            text_encoder=text_encoder,
            tokenizer=tokenizer,
            dataset=dataset,
        )
        model = ServedModel(simulator, simulator.export or Path(ckpt), optional_text(cache))
        if fps is None:
            fps = simulator.fps
        try:
            asyncio.run(_serve_until_sigterm(model, access, listener, host, fps, max_tabs))
        except KeyboardInterrupt:
            return
    raise SystemExit(SIGTERM_STATUS)


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _listen(host: str, port: int | None) -> socket.socket:
    if port is None:
        try:
            return _listen(host, DEFAULT_PORT)
        except UserError:
            return _listen(host, 0)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(
            f"The server cannot listen on {host}, port {port}: {error}. Check --host and --port."
        ) from error


def _address(host: str, port: int, token: str | None) -> str:
    name = host
    if host in ("0.0.0.0", "::", ""):
        name = socket.gethostname()
    elif ":" in host:
        name = f"[{host}]"
    address = f"http://{name}:{port}/"
    if token:
        address += f"?token={token}"
    return address


@contextmanager
def _noting_sigterm() -> Iterator[asyncio.Event]:
    """Set an event on SIGTERM. An exception from the handler would be lost if it landed in a task that is ending."""
    received = asyncio.Event()
    if threading.current_thread() is not threading.main_thread():
        yield received
        return
    loop = asyncio.get_running_loop()
    earlier = signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(received.set))
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, earlier)


async def _serve_until_sigterm(
    model: ServedModel, access: Access, listener: socket.socket, host: str, fps: float, max_tabs: int
) -> None:
    server = Server(model, access, fps, max_tabs)
    runner = web.AppRunner(server.app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        port = listener.getsockname()[1]
        print(f"Play at {_address(host, port, access.token)}", flush=True)
        if access.token:
            print("Anyone with this address can play, and the connection is not encrypted.")
        with _noting_sigterm() as terminated:
            print("Ctrl-C stops the server.", flush=True)
            await terminated.wait()
    finally:
        await runner.cleanup()
