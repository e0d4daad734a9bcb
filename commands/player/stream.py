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
from .world import Message, Session

MESSAGE_BYTES = 2**15
UNACKNOWLEDGED = 6
"""The maximum number of frames in flight, so that a slow network or a hidden tab slows the world down."""


class ModelThread:
    """The single thread that runs the model. The tabs take turns on it."""

    def __init__(self) -> None:
        self.executor, self.turn = ThreadPoolExecutor(1, "model"), asyncio.Lock()

    async def run_next(self, world: Session) -> tuple[list[Message], bool]:
        """Run the world's next job to completion, even if cancelled. Return its frames and whether it was urgent."""
        async with self.turn:
            if not world.has_work():
                return [], False
            urgent, job = world.urgent, asyncio.wrap_future(self.executor.submit(world.next_job()))
            try:
                return await asyncio.shield(job), urgent
            finally:
                await asyncio.wait([job])


class Stream:
    """Serves a world through a WebSocket until it closes. An `fps` of 0 runs as fast as the model can."""

    def __init__(self, socket: web.WebSocketResponse, world: Session, model: ModelThread, fps: float) -> None:
        self.socket, self.world, self.model, self.interval = socket, world, model, 1 / fps if fps else 0.0
        self.queue: deque[Message] = deque([world.latest] if world.latest else [])
        self.sent, self.acknowledged, self.due = 0, 0, 0.0
        self._state: Message | None = None
        self._wakers = asyncio.Event(), asyncio.Event()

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
        for waker in self._wakers:
            waker.set()

    async def _wait(self, waker: asyncio.Event, seconds_left: Callable[[], float]) -> None:
        while (left := seconds_left()) > 0:
            waker.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(waker.wait(), None if left == math.inf else left)

    async def _report(self, error: Any = None) -> None:
        if error is not None:
            await self.socket.send_json({"type": "error", "text": str(error)})
        if (state := self.world.state()) != self._state:
            self._state = state
            await self.socket.send_json(state)

    async def _receive(self) -> None:
        await self._report()
        async for received in self.socket:
            try:
                self._handle(received.data if received.type == WSMsgType.TEXT else "")
                await self._report()
            except UserError as error:
                await self._report(error)
            self.wake()

    def _handle(self, text: str) -> None:
        try:
            message = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError("The server got a message that is not JSON.") from error
        match message:
            case {"type": "shown", "number": int(number)}:
                self.acknowledged = max(self.acknowledged, min(number, self.sent))
            case _:
                self.world.handle(message)

    async def _step(self) -> None:
        seconds, count = 0.0, 1

        def seconds_left() -> float:
            """Return the time until the next step, which starts as late as possible to use the latest input."""
            if not self.world.has_work() or (len(self.queue) > count and not self.world.urgent):
                return math.inf
            needed_in = max(self.due - monotonic(), 0) + len(self.queue) * self.interval
            return 0 if self.world.urgent else needed_in - seconds

        while True:
            await self._wait(self._wakers[0], seconds_left)
            began, error = monotonic(), None
            try:
                pictures, urgent = await self.model.run_next(self.world)
            except Exception as fault:
                pictures, urgent, error = [], False, fault
                if not isinstance(fault, UserError):
                    traceback.print_exc()
                    error = f"The model failed ({type(fault).__name__}). The terminal has the details."  # type: ignore[assignment]
            if pictures:
                seconds, count = monotonic() - began, len(pictures)
            if urgent and pictures:
                self.queue.clear()
                self.due = 0
            self.queue.extend(pictures)
            await self._report(error)
            self.wake()

    async def _send(self) -> None:
        def seconds_left() -> float:
            """Return the time until the next frame is due. A new connection gets one frame even while paused."""
            waits = (self.world.paused and self.sent) or self.sent - self.acknowledged >= UNACKNOWLEDGED
            return self.due - monotonic() if self.queue and not waits else math.inf

        while True:
            await self._wait(self._wakers[1], seconds_left)
            # A picture that is a little late does not delay those after it.
            self.sent, late = self.sent + 1, monotonic() - self.due
            self.due += self.interval + (late if late > self.interval else 0)
            await self.socket.send_json(self.queue.popleft() | {"number": self.sent})
            self.wake()
