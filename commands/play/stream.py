"""One WebSocket connection, which steps a world just in time and sends its frames at an even pace."""

import asyncio
import json
import math
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any

from aiohttp import WSMsgType, web

from ...lit_models.core.errors import UserError
from .session import Message, Session

MESSAGE_BYTES = 2**15
UNACKNOWLEDGED = 6
"""The maximum number of frames in flight, so that a slow network or a hidden tab slows the world down."""


class ModelThread:
    """The single thread that runs the model. The tabs take turns on it."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, "model")
        self.turn = asyncio.Lock()

    async def run_next(self, world: Session) -> tuple[list[Message], bool]:
        """Run the world's next job to completion, even if cancelled. Return its frames and whether it was urgent."""
        async with self.turn:
            if not world.has_work():
                return [], False
            urgent = world.urgent
            job = asyncio.wrap_future(self.executor.submit(world.next_job()))
            try:
                return await asyncio.shield(job), urgent
            finally:
                await asyncio.wait([job])


class PictureStream:
    """Serves a world through a WebSocket until it closes. An `fps` of 0 runs as fast as the model can.

    Attributes:
        client_close_code: The code with which the client closed the connection, or None if it has not.
    """

    def __init__(self, socket: web.WebSocketResponse, world: Session, model: ModelThread, fps: float) -> None:
        self.socket = socket
        self.world = world
        self.model = model
        self.interval = 1 / fps if fps else 0.0
        self.queue: deque[Message] = deque()
        if world.latest:
            self.queue.append(world.latest)
        self.sent = 0
        self.acknowledged = 0
        self.due = 0.0
        self.client_close_code: int | None = None
        self._state: Message | None = None
        self._step_waker = asyncio.Event()
        self._send_waker = asyncio.Event()

    async def run(self) -> None:
        tasks = [asyncio.create_task(work()) for work in (self._receive, self._step, self._send)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with suppress(ConnectionError):
                done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def wake(self) -> None:
        self._step_waker.set()
        self._send_waker.set()

    async def _wait(self, waker: asyncio.Event, seconds_left: Callable[[], float]) -> None:
        while True:
            left = seconds_left()
            if left <= 0:
                return
            timeout = None if left == math.inf else left
            waker.clear()
            with suppress(TimeoutError):
                # Python 3.11's `wait_for` can swallow a cancellation, and so outlive the connection.
                async with asyncio.timeout(timeout):
                    await waker.wait()

    async def report(self, error: Any = None) -> None:
        """Send the error if there is one, and the world's state if it has changed."""
        if error is not None:
            await self.socket.send_json({"type": "error", "text": str(error)})
        state = self.world.state()
        if state != self._state:
            self._state = state
            await self.socket.send_json(state)

    async def _receive(self) -> None:
        await self.report()
        while True:
            received = await self.socket.receive()
            if received.type == WSMsgType.TEXT:
                text = received.data
            elif received.type == WSMsgType.BINARY:
                text = ""  # It is refused like any other message that is not JSON.
            else:
                break
            try:
                await self._handle(text)
                await self.report()
            except UserError as error:
                await self.report(error)
            self.wake()
        if received.type == WSMsgType.CLOSE:
            self.client_close_code = received.data

    async def _handle(self, text: str) -> None:
        try:
            message = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError("The server got a message that is not JSON.") from error
        match message:
            case {"type": "shown", "number": int(number)}:
                self.acknowledged = max(self.acknowledged, min(number, self.sent))
            case {"type": "ping"}:  # A page cannot see the protocol's own pings.
                await self.socket.send_json({"type": "pong"})
            case _:
                self.world.handle(message)

    async def _step(self) -> None:
        step_seconds = 0.0
        pictures_per_step = 1

        def seconds_left() -> float:
            """Return the time until the next step, which starts as late as possible to use the latest input."""
            if not self.world.has_work():
                return math.inf
            if self.world.urgent:
                return 0
            if len(self.queue) > pictures_per_step:
                return math.inf
            needed_in = max(self.due - monotonic(), 0) + len(self.queue) * self.interval
            return needed_in - step_seconds

        while True:
            await self._wait(self._step_waker, seconds_left)
            began = monotonic()
            pictures: list[Message] = []
            error = None
            try:
                pictures, urgent = await self.model.run_next(self.world)
            except UserError as refusal:
                error = str(refusal)
            except Exception as fault:
                traceback.print_exc()
                error = f"The model failed ({type(fault).__name__}). The terminal has the details."
            if pictures:
                step_seconds = monotonic() - began
                pictures_per_step = len(pictures)
                if urgent or pictures[0].get("given"):
                    self.queue.clear()
                    self.due = 0
            self.queue.extend(pictures)
            await self.report(error)
            self.wake()

    async def _send(self) -> None:
        def seconds_left() -> float:
            """Return the time until the next frame is due. A connection's or a reset's first comes even if paused."""
            if not self.queue or self.sent - self.acknowledged >= UNACKNOWLEDGED:
                return math.inf
            if self.world.paused and self.sent and not self.queue[0].get("given"):
                return math.inf
            return self.due - monotonic()

        while True:
            await self._wait(self._send_waker, seconds_left)
            self.sent += 1
            # A picture that is a little late does not delay those after it.
            late = monotonic() - self.due
            if late > self.interval:
                self.due += late
            self.due += self.interval
            picture = self.queue.popleft()
            await self.socket.send_json(picture | {"number": self.sent})
            self.wake()
