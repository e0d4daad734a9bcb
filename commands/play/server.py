"""The player's HTTP and WebSocket routes, and the assignment of worlds to browser tabs."""

import asyncio
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from time import monotonic

from aiohttp import WSCloseCode, web

from ...lit_models.core.errors import UserError
from .access import Access
from .model import ServedModel
from .session import Session
from .stream import MESSAGE_BYTES, ModelThread, PictureStream
from .uploads import TOO_MANY_BYTES, UPLOAD_BYTES, read_upload

_FILES = ("player.css", "player.js", "connection.js", "dom.js", "files.js", "keys.js", "screen.js", "sliders.js")
PAGE = {"/": "index.html"} | {f"/{name}": name for name in _FILES}
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
FULL = 4000
"""The WebSocket close code that says that the server has too many tabs."""
TAKEN_OVER = 4001
"""The close code that says that another connection has taken over this world."""
HEARTBEAT_SECONDS = 20
RESERVED_SECONDS: dict[int | None, float] = {WSCloseCode.OK: 0, WSCloseCode.GOING_AWAY: 10}
"""How long a world is reserved for its tab, by the client's close code. Closing and reloading a tab both go away."""
RESERVED_SECONDS_AFTER_CUT = 120


class Server:
    """The web app.

    A world outlives its connection. Once its reservation has run out, a new tab that needs room evicts it.
    """

    def __init__(self, model: ServedModel, access: Access, fps: float, max_tabs: int) -> None:
        self.model = model
        self.fps = fps
        self.max_tabs = max_tabs
        self.description = model.describe()
        self.worlds: dict[str, Session] = {}
        self.streams: dict[str, PictureStream] = {}
        self.reserved_until: dict[str, float] = {}
        self.thread = ModelThread()
        self.saving = asyncio.Lock()
        self._decoding = asyncio.Lock()
        self.app = web.Application(middlewares=[access.check], client_max_size=UPLOAD_BYTES + 1)
        self.app.add_routes(web.get(path, self._page) for path in PAGE)
        self.app.add_routes([web.get("/ws", self._connect), web.get("/walk.mp4", self._save)])
        self.app.add_routes([web.post("/upload", self._upload), web.post("/check", self._check)])
        self.app.on_response_prepare.append(access.add_headers)
        self.app.on_shutdown.append(self._close)

    async def _close(self, _: web.Application) -> None:
        for stream in list(self.streams.values()):
            await stream.socket.close(code=WSCloseCode.GOING_AWAY, drain=False)
        self.thread.executor.shutdown(wait=False)

    async def _page(self, request: web.Request) -> web.Response:
        name = PAGE[request.path]
        content = files(__package__).joinpath("page", name).read_bytes()
        return web.Response(body=content, content_type=_TYPES[Path(name).suffix], charset="utf-8")

    async def _check(self, _: web.Request) -> web.Response:
        """A browser hides why a WebSocket was refused. This request meets the same checks, and shows their answer."""
        return web.Response(status=204)

    def _world_for(self, wanted: str) -> Session | None:
        if wanted in self.worlds:
            self.reserved_until.pop(wanted, None)
            return self.worlds[wanted]
        if len(self.worlds) >= self.max_tabs:
            unreserved = [key for key, until in self.reserved_until.items() if until <= monotonic()]
            if not unreserved:
                return None
            evicted = unreserved[0]
            del self.worlds[evicted]
            del self.reserved_until[evicted]
        world = Session(self.model)
        self.worlds[world.id] = world
        return world

    def _why_full(self) -> str:
        text = f"The server already has {self.max_tabs} tab(s). "
        if self.reserved_until:
            return text + "One has gone, and you get its place unless it comes back. --max-tabs allows more."
        return text + "Close one, or start it with a higher --max-tabs."

    async def _connect(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            timeout=1, heartbeat=HEARTBEAT_SECONDS, compress=False, max_msg_size=MESSAGE_BYTES
        )
        with suppress(ConnectionError):
            await socket.prepare(request)
            world = self._world_for(request.query.get("world", ""))
            if world is None:
                await socket.send_json({"type": "full", "text": self._why_full()})
                await socket.close(code=FULL)
            else:
                await self._serve(socket, world)
        return socket

    async def _serve(self, socket: web.WebSocketResponse, world: Session) -> None:
        earlier = self.streams.get(world.id)
        stream = PictureStream(socket, world, self.thread, self.fps)
        self.streams[world.id] = stream
        try:
            if earlier is not None:
                await earlier.socket.close(code=TAKEN_OVER, drain=False)
            world.steering.let_go()
            await socket.send_json({"type": "hello", "world": world.id} | self.description)
            await stream.run()
        finally:
            if self.streams.get(world.id) is stream:
                del self.streams[world.id]
                seconds = RESERVED_SECONDS.get(stream.client_close_code, RESERVED_SECONDS_AFTER_CUT)
                self.reserved_until[world.id] = monotonic() + seconds

    def _world_of(self, request: web.Request) -> Session:
        world = self.worlds.get(request.query.get("world", ""))
        if world is None:
            raise web.HTTPNotFound(text="The server has no such world. Reload the page.")
        return world

    async def _upload(self, request: web.Request) -> web.Response:
        """Accept a starting picture. It is decoded outside the model's thread, so that other tabs play on."""
        world = self._world_of(request)
        too_large = web.Response(status=413, text=TOO_MANY_BYTES)
        if (request.content_length or 0) > UPLOAD_BYTES:
            return too_large
        try:
            content = await request.read()
        except web.HTTPRequestEntityTooLarge:
            return too_large
        except (ConnectionError, web.RequestPayloadError):
            return web.Response(status=400, text="The upload was cut off, so try it again.")
        try:
            async with self._decoding:
                picture = await asyncio.to_thread(read_upload, content)
            world.upload(picture, request.query.get("view"))
        except UserError as error:
            return web.Response(status=400, text=str(error))
        stream = self.streams.get(world.id)
        if stream is not None:
            stream.wake()
            with suppress(ConnectionError):
                await stream.report()
        return web.Response(status=202)

    async def _save(self, request: web.Request) -> web.Response:
        """Send a walk as it is now. The page names the walk, since a later reset can overtake this request."""
        recordings = self._world_of(request).recordings
        if "walk" in request.query:
            recording = recordings.numbered(request.query["walk"])
        else:
            recording = recordings.latest
        if recording is None or not recording.frames:
            raise web.HTTPConflict(text="There is no such walk to save.")
        frames = recording.frames
        async with self.saving:
            content = await asyncio.to_thread(recording.mp4, frames, self.model.simulator.fps)
        headers = {"Content-Disposition": 'attachment; filename="walk.mp4"'}
        return web.Response(body=content, content_type="video/mp4", headers=headers)
