"""The player's HTTP and WebSocket routes, and the assignment of worlds to browser tabs."""

import asyncio
from contextlib import suppress
from importlib.resources import files

from aiohttp import WSCloseCode, web

from .access import Access
from .model import UPLOAD_BYTES, ServedModel
from .stream import MESSAGE_BYTES, ModelThread, Stream
from .world import Session

PAGE = {"/": "index.html", "/player.js": "player.js", "/player.css": "player.css"}
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
FULL, TAKEN_OVER = 4000, 4001
"""WebSocket close codes: the server has too many tabs, or another connection has taken over this world."""
HEARTBEAT_SECONDS = 20


class Server:
    """The web app.

    A world outlives its connection, and the least recently used is evicted when a new tab needs room.
    """

    def __init__(self, model: ServedModel, access: Access, fps: float, max_tabs: int) -> None:
        self.model, self.fps, self.max_tabs, self.description = model, fps, max_tabs, model.describe()
        self.worlds: dict[str, Session] = {}
        self.streams: dict[str, Stream] = {}
        self.thread, self._saving = ModelThread(), asyncio.Lock()
        self.app = web.Application(middlewares=[access.check], client_max_size=UPLOAD_BYTES + 1)
        self.app.add_routes(web.get(path, self._page) for path in PAGE)
        self.app.add_routes([web.get("/ws", self._connect), web.get("/walk.mp4", self._save)])
        self.app.add_routes([web.post("/upload", self._upload)])
        self.app.on_response_prepare.append(access.add_headers)
        self.app.on_shutdown.append(self._close)

    async def _close(self, _: web.Application) -> None:
        for stream in list(self.streams.values()):
            await stream.socket.close(code=WSCloseCode.GOING_AWAY, drain=False)
        self.thread.executor.shutdown(wait=False)

    async def _page(self, request: web.Request) -> web.Response:
        name = PAGE[request.path]
        content = files(__package__).joinpath("page", name).read_bytes()
        return web.Response(body=content, content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8")

    def _world_for(self, wanted: str) -> Session | None:
        if wanted in self.worlds:
            return self.worlds[wanted]
        if len(self.worlds) >= self.max_tabs:
            if (unused := next((key for key in self.worlds if key not in self.streams), None)) is None:
                return None
            del self.worlds[unused]
        world = Session(self.model)
        return self.worlds.setdefault(world.id, world)

    async def _connect(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            timeout=1, heartbeat=HEARTBEAT_SECONDS, compress=False, max_msg_size=MESSAGE_BYTES
        )
        await socket.prepare(request)
        if (world := self._world_for(request.query.get("world", ""))) is None:
            text = f"The server already has {self.max_tabs} tab(s). Close one, or start it with a higher --max-tabs."
            await socket.send_json({"type": "error", "text": text})
            await socket.close(code=FULL)
            return socket
        earlier, stream = self.streams.get(world.id), Stream(socket, world, self.thread, self.fps)
        self.streams[world.id] = stream
        try:
            if earlier is not None:
                await earlier.socket.close(code=TAKEN_OVER, drain=False)
            world.release_keys()
            with suppress(ConnectionError):
                await socket.send_json({"type": "hello", "world": world.id} | self.description)
                await stream.run()
        finally:
            if self.streams.get(world.id) is stream:
                del self.streams[world.id]
                self.worlds[world.id] = self.worlds.pop(world.id)
        return socket

    def _world_of(self, request: web.Request) -> Session:
        if (world := self.worlds.get(request.query.get("world", ""))) is None:
            raise web.HTTPNotFound(text="The server has no such world. Reload the page.")
        return world

    async def _upload(self, request: web.Request) -> web.Response:
        """Accept a start image. If it is unusable, the error is sent later through the WebSocket."""
        world = self._world_of(request)
        if (request.content_length or 0) > UPLOAD_BYTES:
            text = f"The file is larger than {UPLOAD_BYTES // 2**20} MiB. Choose a smaller picture."
            raise web.HTTPRequestEntityTooLarge(UPLOAD_BYTES, request.content_length or 0, text=text)
        world.upload(await request.read())
        if world.id in self.streams:
            self.streams[world.id].wake()
        return web.Response(status=202)

    async def _save(self, request: web.Request) -> web.Response:
        if (world := self._world_of(request)).latest is None:
            raise web.HTTPConflict(text="There is nothing to save yet.")
        async with self._saving:
            content = await asyncio.to_thread(world.recording.mp4, self.model.simulator.fps)
        headers = {"Content-Disposition": 'attachment; filename="walk.mp4"'}
        return web.Response(body=content, content_type="video/mp4", headers=headers)
