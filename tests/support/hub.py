"""A stand-in for the Hugging Face Hub on 127.0.0.1, which the real client downloads from."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub

COMMIT = "c" * 40
API = re.compile(r"/api/(?P<kind>model|dataset)s/(?P<name>[^/]+/[^/]+)(/(?P<call>revision|tree)/.*)?")
FILE = re.compile(r"/(?P<kind>datasets/)?(?P<name>[^/]+/[^/]+)/resolve/[^/]+/(?P<file>.*)")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if match := API.fullmatch(path):
            self.describe(match)
        elif match := FILE.fullmatch(path):
            self.send_file(match)
        else:
            self.answer(404)

    do_HEAD = do_GET

    def describe(self, match):
        folder = self.server.repositories.get((match["kind"], match["name"]))
        if folder is None:
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
            return
        files = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
        if match["call"] == "tree":
            content = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": oid(file)}
                for name, file in files.items()
            ]
        else:
            content = {"id": match["name"], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        self.answer(200, json.dumps(content).encode())

    def send_file(self, match):
        kind = "dataset" if match["kind"] else "model"
        file = self.server.repositories[kind, match["name"]] / match["file"]
        if not file.is_file():
            self.answer(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            return
        if self.command == "GET":
            self.server.sent.append(match["file"])
        self.answer(200, file.read_bytes(), {"X-Repo-Commit": COMMIT, "ETag": f'"{oid(file)}"'})


def oid(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextmanager
def local_hub(monkeypatch):
    """Yield the server. Put folders into its `repositories` by (kind, name), and read the files that it `sent`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repositories = {}
    server.sent = []
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub_cache").resolve()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
