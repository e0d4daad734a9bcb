"""Access control for the player's server."""

import ipaddress
import secrets
import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    return host == "localhost" or bool((address := _address(host)) and address.is_loopback)


class Access:
    """Checks each request's Host header against DNS rebinding, its Origin against cross-site scripts, and its token.

    Args:
        host: The address that the server listens on. Any address but loopback requires a token.
        names: Additional host names to accept, such as a proxy's. Giving any also requires a token.
    """

    def __init__(self, host: str, names: Iterable[str] = ()) -> None:
        names = {name.lower() for name in names}
        self.token = None if is_loopback(host) and not names else secrets.token_urlsafe(18)
        self.names = {*names, host.lower(), socket.gethostname().lower(), f"{socket.gethostname().lower()}.local"}
        self._cookie = f"litloom_{secrets.token_hex(4)}"  # Servers on different ports share their cookies.

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            return False
        return is_loopback(name) or (self.token is not None and (name in self.names or _address(name) is not None))

    def _is_token(self, given: str | None) -> bool:
        return bool(self.token and given and given.isascii() and secrets.compare_digest(given, self.token))

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not self._is_ours(host):
            raise web.HTTPForbidden(text="This server does not answer to that name. Start it with --allow-host NAME.")
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            raise web.HTTPForbidden(text="Only this server's own page may use it.")
        if self.token and not any(map(self._is_token, (request.query.get("token"), request.cookies.get(self._cookie)))):
            raise web.HTTPForbidden(text="Open the whole address that `litloom play` printed, with its token.")
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)
        if self._is_token(request.query.get("token")):
            response.headers["Set-Cookie"] = f"{self._cookie}={self.token}; Path=/; HttpOnly; SameSite=Lax"
