"""Steer a world model live, in a browser."""

import asyncio
import math
import signal
import socket
import threading
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aiohttp import web
from PIL import Image

from ...lit_models import Simulator
from ...lit_models.core.errors import UserError, require_at_least
from ..flag_values import device_flag, dtype_flag
from ..flags import DEFAULT_PORT
from ..process import SIGTERM_STATUS
from .access import Access
from .model import ServedModel
from .server import Server


def _listen(host: str, port: int | None) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, DEFAULT_PORT if port is None else port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        if port is None:
            return _listen(host, 0)
        raise UserError(
            f"The server cannot listen on {host}, port {port}: {error}. Check --host and --port."
        ) from error


def _address(host: str, port: int, token: str | None) -> str:
    name = host
    if host in ("0.0.0.0", "::", ""):
        name = socket.gethostname()
    elif ":" in host:
        name = f"[{host}]"
    return f"http://{name}:{port}/" + (f"?token={token}" if token else "")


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


async def _serve(model: ServedModel, access: Access, listener: socket.socket, flags: Namespace) -> None:
    server = Server(model, access, model.simulator.fps if flags.fps is None else flags.fps, flags.max_tabs)
    runner = web.AppRunner(server.app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        print(f"Play at {_address(flags.host, listener.getsockname()[1], access.token)}", flush=True)
        if access.token:
            print("Anyone with this address can play, and the connection is not encrypted.")
        with _noting_sigterm() as terminated:
            print("Ctrl-C stops the server.", flush=True)
            await terminated.wait()
    finally:
        await runner.cleanup()


def run(flags: Namespace) -> None:
    flags.device = device_flag(flags.device)
    require_at_least(1, **{"--max-tabs": flags.max_tabs, "--steps": flags.steps})
    if flags.fps is not None and not 0 <= flags.fps < math.inf:
        raise UserError(f"--fps is {flags.fps}; it must be a number of at least 0.")
    access = Access(flags.host, flags.allow_host)
    warnings.simplefilter("error", Image.DecompressionBombWarning)  # The page refuses such an upload in its own words.
    with _listen(flags.host, flags.port) as listener:
        names = "device", "steps", "guidance", "vae", "text_encoder", "tokenizer", "dataset"
        settings = {name: getattr(flags, name) for name in names}
        simulator = Simulator.from_pretrained(flags.ckpt, dtype=dtype_flag(flags.precision), **settings)
        model = ServedModel(simulator, flags.ckpt, flags.cache)
        with suppress(KeyboardInterrupt):
            asyncio.run(_serve(model, access, listener, flags))
            raise SystemExit(SIGTERM_STATUS)
