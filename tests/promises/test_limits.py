"""Past a stated limit a refusal is quick and small, and ten times the input is no more than ten times the work."""

import contextlib
import importlib
import json
import multiprocessing
import os
import resource
import sys
import tracemalloc
import zlib
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from litloom.cli import COMMANDS, main
from litloom.datamodules import DialogueDataModule, EpisodeDataModule, LatentDataModule, TextDataModule, VideoDataModule
from litloom.datamodules.encoding.cache import Cache
from litloom.datamodules.formats.pose_files import read_poses
from litloom.datamodules.sources import LeRobotSet
from support.data import edit_info, encode_video, lerobot, marked_frame, write_lines

SPARE_BYTES, CPU_SECONDS = 2**29, 10
GIB = "the limit for such a file is 1,073,741,824"


def _capped(args):
    used = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
    resource.setrlimit(resource.RLIMIT_DATA, (used + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Path("stderr.txt").open("w") as file, contextlib.redirect_stderr(file):
        main(args)


def refused_within_caps(*args):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces a cap on a process's data")
    importlib.import_module(f"litloom.commands.{COMMANDS[args[0]][0]}")  # So that the caps need no room for it.
    child = multiprocessing.get_context("fork").Process(target=_capped, args=(args,))
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    message = Path("stderr.txt").read_text()
    assert (status, message.count("litloom: error:")) == (2, 1), message[-1000:]
    assert len(message) < 2000
    return message


def sparse(name, size, start=b""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(start)
    os.truncate(name, size)


def fit(pipeline, flag="--data.path"):
    return "fit", "--config", f"{pipeline}/tiny", flag


def manifest(**line):
    encode_video("a.mp4", [marked_frame(0, 0)])
    write_lines(Path("list.jsonl"), [{"video_path": "a.mp4", **line}])
    return "verify", "list.jsonl"


@pytest.mark.parametrize(
    ("args", "name", "limit"),
    [
        (("fit", "--config"), "a.yaml", 2**20),
        (("verify",), "a.jsonl", 2**30),
        pytest.param(fit("video_vae"), "a.jsonl", 2**30, marks=pytest.mark.slow),
        pytest.param(fit("detector"), "a.jsonl", 2**30, marks=pytest.mark.slow),
        pytest.param(fit("intervention"), "a.jsonl", 2**30, marks=pytest.mark.slow),
    ],
)
def test_a_file_one_byte_too_large(args, name, limit):
    sparse(name, limit + 1)
    assert f"{name} is {limit + 1:,} bytes, and the limit for such a file is {limit:,}" in refused_within_caps(
        *args, name
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["meta/info.json", "meta/episodes.jsonl", "meta/tasks.jsonl", "cache.json"])
def test_metadata_that_is_too_large(name):
    sparse(lerobot("set", lengths=(2,)) / name, 2**33)
    assert f"{name} is {2**33:,} bytes, and {GIB}" in refused_within_caps("verify", "set")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "name", "limit"),
    [
        ("pose_path", "a.json", 2**30),
        ("pose_path", "a.txt", 2**20),
        ("pose_path", "a.npy", 2**30),
        ("action", "a.npy", 2**30),
    ],
)
def test_poses_and_actions_that_are_too_large(key, name, limit):
    sparse(name, limit + 1)
    assert f"the limit for such a file is {limit:,}" in refused_within_caps(*manifest(**{key: name}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "message"),
    [(b'{"text": "ab"}\n{"text": "', "line 2 is longer than the limit of 134,217,728"), (b"[\n", GIB), (b"[", GIB)],
)
def test_documents_without_end(start, message):
    sparse("a.jsonl", 2**33, start)
    assert message in refused_within_caps(*fit("memory_lm"), "a.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "a: " + "[" * 500_000, "nested too deeply"),
        ("a.yaml", "k0: &k0 [1]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(60)), "100,000"),
        ("a.json", "[" * 10**7, "nested too deeply"),
        ("a.jsonl", '{"a":' * 10**6, "line 1: a value is nested too deeply"),
        ("a.jsonl", '{"a":' + "9" * 10**7 + "}", "line 1: a number has too many digits"),
    ],
    ids=["nested YAML", "YAML aliases", "nested array", "nested line", "digits"],
)
def test_nesting_and_expansion(name, text, message):
    Path(name).write_text(text)
    assert message in refused_within_caps(*(("fit", "--config") if name == "a.yaml" else ("verify",)), name)


@pytest.mark.slow
def test_a_pose_string_of_too_many_steps():
    Path("a.txt").write_text("w-9," * 260_000)
    assert "the limit is 1,000,000" in refused_within_caps(*manifest(pose_path="a.txt"))


@pytest.mark.slow
def test_a_picture_of_too_many_pixels():
    Image.new("L", (1, 1)).save("a.png")
    data = bytearray(Path("a.png").read_bytes())
    data[16:24] = (20_000).to_bytes(4) * 2
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    Path("a.png").write_bytes(data)
    assert "limit of 178956970 pixels" in refused_within_caps(*fit("video_vae"), "a.png")


LATENTS = "cache", "--what", "latents", "--out", "cache"
TEXT = "cache", "--what", "text", "--out", "cache", "--text-encoder", ".", "--tokenizer", "."


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((*LATENTS, "--episodes", "0-10000000"), "below 10,000,000"),
        ((*LATENTS, "--episodes", "0-9999999,0"), "limit of 10,000,000 episodes"),
        ((*LATENTS, "--width", 8193), "limited to 8192"),
        pytest.param((*TEXT, "--max-text-tokens", 4097), "the limit is 4096", marks=pytest.mark.slow),
        (("generate", "--ckpt", "a.ckpt", "--prompt", "a", "--slots", 2**24 + 1), "at most 16,777,216"),
    ],
)
def test_a_flag_past_its_limit(args, message):
    assert message in refused_within_caps(*args)


# Each of these writes `size` units of input into a folder, and returns what starts up on it.


def documents(folder, size):
    write_lines(folder / "a.jsonl", [{"text": f"Document {n}. " * 40} for n in range(20 * size)])
    return lambda: TextDataModule(folder / "a.jsonl", cache_dir=folder / "tokens").setup("fit")


def dialogues(folder, size):
    row = {"ai_response": "hello " * 20, "risk_level": 0}
    write_lines(
        folder / "a.jsonl", [row | {"conversation_id": n // 4, "user_input": f"q{n}"} for n in range(20 * size)]
    )
    return lambda: DialogueDataModule(folder / "a.jsonl").setup("fit")


def videos(folder, size):
    first = encode_video(folder / "0.mp4", [marked_frame(0, n) for n in range(9)])
    for n in range(1, size):
        (folder / f"{n}.mp4").hardlink_to(first)
    return lambda: VideoDataModule(folder, height=8192).setup("fit")  # At that size no frames are kept.


def manifests(folder, size):
    videos(folder, size)
    write_lines(folder / "a.jsonl", [{"video": f"{n}.mp4", "action": [[0.5] * 7] * 9} for n in range(size)])
    return lambda: EpisodeDataModule(folder / "a.jsonl").episodes


def robot(folder, size):
    lerobot(folder, lengths=(9,))
    edit_info(folder, chunks_size=1000)
    write_lines(folder / "meta/episodes.jsonl", [{"episode_index": n, "length": 9} for n in range(size)])
    for first in list(folder.rglob("episode_000000.*")):
        for n in range(1, size):
            first.with_stem(f"episode_{n:06d}").hardlink_to(first)
    return lambda: VideoDataModule(folder, height=8192).setup("fit")


def cached(folder, size):
    cache = Cache(folder)
    for episode in range(size):
        with cache.writing_latents(episode, (20, 4, 16, 16)) as append:
            append(np.ones((20, 4, 16, 16)))
        cache.write_controls(episode, {"action": np.ones((20, 7))}, {})
    return lambda: LatentDataModule(folder).setup("fit")


def poses(folder, size):
    entry = {"w2c": np.eye(4).tolist(), "intrinsic": [30, 30, 24, 16]}
    (folder / "a.json").write_text(json.dumps(dict.fromkeys(range(20 * size), entry)))
    return lambda: read_poses(folder / "a.json")


def cost(make, folder, size):
    """The peak of traced memory, and the number of calls, which stands in for time."""
    folder.mkdir()
    start, calls = make(folder, size), 0

    def count(*_):
        nonlocal calls
        calls += 1

    tracemalloc.start()
    sys.setprofile(count)
    try:
        start()
        return tracemalloc.get_traced_memory()[1], calls
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("make", [documents, dialogues, videos, manifests, robot, cached, poses])
def test_ten_times_the_input_costs_no_more_than_in_proportion(make, tmp_path):
    cost(make, tmp_path / "first use", 10)
    usual, tenfold = (np.array(cost(make, tmp_path / str(size), size)) for size in (20, 200))
    assert (tenfold < 12 * usual).all(), (usual, tenfold)


@pytest.mark.slow
def test_a_text_file_is_never_held_whole(tmp_path):
    def book(folder, size):
        (folder / "a.txt").write_text("Seven words make up this short line.\n" * 30_000 * size)
        return lambda: TextDataModule(folder / "a.txt", cache_dir=folder / "tokens").setup("fit")

    usual, tenfold = (cost(book, tmp_path / str(size), size)[0] for size in (2, 20))
    assert tenfold < 1.5 * usual


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda path, *rest, **named: calls.append(path) or function(path, *rest, **named))
    return calls


@pytest.mark.slow
def test_files_that_episodes_share_are_read_once_for_all_of_them(monkeypatch):
    source = LeRobotSet(lerobot("set", "v3.0", lengths=(3,) * 6).absolute())
    tables, opened = counted(monkeypatch, pq, "read_table"), counted(monkeypatch, av, "open")
    source.note_unreadable(source.cameras)
    for episode in source.lengths:
        source.controls(episode)
    assert len(opened) == len(set(opened)) == 2
    assert (len(tables), len(set(tables))) == (6, 3)  # To find the rows, and for their controls.
