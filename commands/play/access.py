"""Access control for the player's server."""

import ipaddress
import re
import secrets
import socket
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from ...lit_models.core.errors import UserError

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_DEFAULT_PORTS = (80, 443)


class Site(NamedTuple):
    """A host name in lower-case ASCII, and its port unless that is the default of HTTP or HTTPS."""

    name: str
    port: int | None


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _site(text: str) -> Site | None:
    """Parse a host name, a host with a port, or a URL. Return None for anything else."""
    address = _address(text)
    if address is not None:
        return Site(str(address), None)
    if "://" not in text:
        text = f"//{text}"
    try:
        url = urlsplit(text)
        hostname = url.hostname or ""
        name = hostname.removesuffix(".").encode("idna").decode()
        port = url.port
    except ValueError:
        return None
    if not re.fullmatch(r"[\w.-]+", name) and not _address(name):
        return None
    if port in _DEFAULT_PORTS:
        port = None
    return Site(name, port)


def _allowed_site(text: str) -> Site:
    site = _site(text.strip())
    if site is None:
        raise UserError(f"--allow-host is {text!r}. Give one host as it is in the address bar, as in proxy.test:8443.")
    return site


def is_loopback(host: str) -> bool:
    if host == "localhost":
        return True
    address = _address(host)
    return address is not None and address.is_loopback


class Access:
    """Checks each request's Host header against DNS rebinding, its Origin against cross-site scripts, and its token.

    Args:
        host: The address that the server listens on. Any address but loopback requires a token.
        names: Additional hosts to accept, such as a proxy's, with or without a port. Giving any also requires a token.
    """

    def __init__(self, host: str, names: Iterable[str] = ()) -> None:
        self.allowed = {_allowed_site(name) for name in names}
        self.token: str | None = None
        if self.allowed or not is_loopback(host):
            self.token = secrets.token_urlsafe(18)
        machine = socket.gethostname().lower()
        self.names = {host.lower(), machine, f"{machine}.local", *(site.name for site in self.allowed)}
        self._cookie = f"litloom_{secrets.token_hex(4)}"  # Servers on different ports share their cookies.

    def _is_our_host(self, host: str) -> bool:
        site = _site(host)
        if site is None:
            return False
        if is_loopback(site.name):
            return True
        return self.token is not None and (site.name in self.names or _address(site.name) is not None)

    def _is_our_origin(self, origin: str | None, host: str) -> bool:
        """A proxy may replace the Host header or drop its port, so an allowed site's page is ours too."""
        if origin in (None, f"http://{host}", f"https://{host}"):
            return True
        return _site(str(origin)) in self.allowed

    def _is_token(self, given: str | None) -> bool:
        if not self.token or not given or not given.isascii():
            return False
        return secrets.compare_digest(given, self.token)

    def _has_token(self, request: web.Request) -> bool:
        return self._is_token(request.query.get("token")) or self._is_token(request.cookies.get(self._cookie))

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not self._is_our_host(host):
            raise web.HTTPForbidden(text="This server does not answer to that name. Start it with --allow-host NAME.")
        if not self._is_our_origin(request.headers.get("Origin"), host):
            raise web.HTTPForbidden(
                text="Only this server's own page may use it. Behind a proxy, start it with --allow-host NAME:PORT."
            )
        if self.token and not self._has_token(request):
            raise web.HTTPForbidden(
                text="Open the new address that `litloom play` printed, with its token, which changes at each start."
            )
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)
        if self._is_token(request.query.get("token")):
            response.headers["Set-Cookie"] = f"{self._cookie}={self.token}; Path=/; HttpOnly; SameSite=Lax"
