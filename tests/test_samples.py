"""`make samples`, against repositories and a Git LFS server that stand in for the public ones."""

import hashlib
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import samples as script

VIDEO = b"\0a video"
FILES = {
    "other/meta/info.json": b'{"robot_type": "other"}',
    "sets/a robot/meta/info.json": b'{"robot_type": "ours"}',
    "sets/a robot/data/0.parquet": b"rows",
    "sets/a robot/videos/head/0.mp4": b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 8\n"
    % hashlib.sha256(VIDEO).hexdigest().encode(),
    "sets/a robot/videos/wrist/0.mp4": b"another camera",
    "book.txt": b"Licence\r\nOnce upon\r\na time.\r\nLicence",
}


def commit(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in ("init", "config uploadpack.allowFilter true", "add .", "commit -m Files", "rev-parse HEAD"):
        done = subprocess.run([*git, *words.split()], check=True, capture_output=True, text=True)
    return done.stdout.strip()


@pytest.fixture
def urls():
    Path("lfs").mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=Path.cwd() / "lfs")) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield Path("git").absolute().as_uri(), f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_it_fetches_the_pinned_files_whole_or_not_at_all_and_goes_on_after_a_failure(urls):
    pinned = commit("git/owner/name", FILES)
    commit("git/owner/name", {"book.txt": b"Once upon a later time.\n"})
    video = Path("lfs/owner/name", pinned, "sets/a robot/videos/head/0.mp4")
    video.parent.mkdir(parents=True)
    video.write_bytes(VIDEO[:4])
    wanted = [
        script.lerobot("robot", "owner/name", pinned[:7], '"ours"', "head"),
        script.Sample("gone.txt", "owner/gone", "HEAD", "*.txt"),
        script.Sample("text/book.txt", "owner/name", pinned[:7], "*/book.txt", r"(?s)Once.*time\.", cut=True),
    ]
    damaged, gone = script.fetch(wanted, Path("out"), *urls)
    assert "does not match its checksum" in damaged
    assert gone.startswith("gone.txt (owner/gone)")
    assert contents("out") == {"text/book.txt": b"Once upon\na time."}

    video.write_bytes(VIDEO)
    Path("out/text/book.txt").write_bytes(b"kept")
    assert script.fetch(wanted[::2], Path("out"), *urls) == []
    assert contents("out") == {
        "text/book.txt": b"kept",
        "lerobot/robot/meta/info.json": b'{"robot_type": "ours"}',
        "lerobot/robot/data/0.parquet": b"rows",
        "lerobot/robot/videos/head/0.mp4": VIDEO,
    }


@pytest.mark.slow
@pytest.mark.realdata
def test_the_listed_samples_are_found_among_copies_of_the_real_files(urls, samples, monkeypatch):
    """Each stand-in holds the real files under their public names, in a folder of its own choosing."""
    for sample in script.SAMPLES:
        source = samples / sample.name
        name = {"shakespeare.txt": "tinyshakespeare/input.txt"}.get(source.name, source.name.removeprefix("intel_"))
        files = contents(source) if source.is_dir() else {"": source.read_bytes()}
        commit(f"git/{sample.repository}", {Path("some", name, key): value for key, value in files.items()})
    monkeypatch.setattr(script, "SAMPLES", [sample._replace(commit="HEAD") for sample in script.SAMPLES])
    script.main(["--out", "out", "--git-url", urls[0], "--lfs-url", urls[1]])
    real = contents(samples)
    fetched = {name: content.rstrip() for name, content in contents("out").items()}
    names = [name for name in real if any(Path(name).is_relative_to(sample.name) for sample in script.SAMPLES)]
    assert fetched == {name: real[name].rstrip() for name in names}
