"""The hosts, origins and tokens that the server accepts."""

import re
import socket

import aiohttp
import pytest

from litloom.commands.play.access import Access
from litloom.commands.play.server import PAGE
from support.player import Client, serving, turning_simulator


@pytest.mark.parametrize("given", ["proxy.test:8443", "https://Proxy.test:8443/play/", "proxy.test.:8443"])
def test_an_allowed_host_may_have_a_port_and_a_proxy_may_change_the_host_header(rooms_model, given):
    access = Access("127.0.0.1", [given, "bücher.test", "[2001:db8::1]:81"])
    with serving(turning_simulator(rooms_model), rooms_model, access=access) as server, Client(server) as tab:

        def status(host, origin):
            return tab.request("POST", f"/check?token={access.token}", headers={"Host": host, "Origin": origin})[0]

        for host in ("proxy.test:8443", "proxy.test", "127.0.0.1:8765"):
            assert status(host, "https://proxy.test:8443") == 204
            assert status(host, "https://proxy.test:9000") == status(host, "https://other.test:8443") == 403
        assert (
            status("localhost", "https://xn--bcher-kva.test") == status("localhost", "http://[2001:db8::1]:81") == 204
        )
        assert status("other.test:8443", "https://proxy.test:8443") == 403


def test_other_hosts_origins_and_paths_are_refused(tab):
    assert tab.request("GET", "/")[0] == tab.request("GET", "/", headers={"Host": "localhost:9000"})[0] == 200
    for host in ("example.test", "127.0.0.1.example.test", "192.0.2.1", "[", socket.gethostname() + ".test"):
        assert tab.request("GET", "/", headers={"Host": host})[0] == 403
    for origin in ("http://example.test", "null", "http://127.0.0.1:1"):
        assert tab.request("POST", f"/upload?world={tab.hello['world']}", headers={"Origin": origin})[0] == 403
        with pytest.raises(aiohttp.WSServerHandshakeError):
            tab.connect(origin=origin)
    assert {tab.request("GET", path)[0] for path in ("/page/index.html", "/%2e%2e/server.py", "/server.py")} == {404}
    pages = b"".join(tab.request("GET", path)[1] for path in PAGE)
    assert not re.search(rb"https?://|innerHTML", pages)


def test_beyond_the_loopback_address_every_route_needs_the_token(rooms_model):
    access = Access("0.0.0.0", ["Proxy.test"])
    with serving(turning_simulator(rooms_model), rooms_model, access=access) as server, Client(server) as tab:
        paths = "/", "/player.js", "/ws", "/walk.mp4", "/?token=wrong", "/?token=é", "/?token="
        assert {tab.request("GET", path)[0] for path in paths} == {403}
        for host, status in (("example.test", 403), ("192.0.2.1:80", 200), ("proxy.test", 200)):
            assert tab.request("GET", f"/?token={access.token}", headers={"Host": host})[0] == status
        assert tab.connect().picture().any()  # By the cookie.
