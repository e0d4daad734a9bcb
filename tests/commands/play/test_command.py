"""`litloom play` itself: its address, its end and its mistakes."""

import re
import signal
import socket
import urllib.request
from pathlib import Path

import pytest

from support.running import LITLOOM, program, wait_until


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGTERM, 143), pytest.param(signal.SIGINT, 0, marks=pytest.mark.slow)]
)
def test_the_command_prints_its_address_and_ends_on_a_signal(rooms_model, sent, status):
    with program(*LITLOOM, "play", "--ckpt", rooms_model, "--port", 0) as job:
        assert wait_until(lambda: "Ctrl-C" in Path("output.txt").read_text(), lambda: job.poll() is None)
        address = re.search(r"http://127\.0\.0\.1:\d+/\s", Path("output.txt").read_text())[0].strip()
        assert b"litloom play" in urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address).read()
        job.send_signal(sent)
        assert job.wait(30) == status
    assert "Traceback" not in Path("output.txt").read_text()


def test_mistakes_are_named(refused, rooms_model, vae):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refused("play", "--ckpt", rooms_model, "--port", taken.getsockname()[1])
    assert "--fps" in refused("play", "--ckpt", rooms_model, "--fps", "nan")
    for host in ("", "*.test", "a.test,b.test", "proxy.test:port"):
        assert "--allow-host is" in refused("play", "--ckpt", rooms_model, "--allow-host", host)
    assert "video_vae" in refused("play", "--ckpt", vae, "--port", 0)
