"""Fetch the public samples that the benchmarks and the `realdata` tests read. `make samples` runs this.

Each source is cloned without its files' contents, and only the files that are wanted are downloaded. A sample that is
already there is kept, and one that fails does not stop the others.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

ROOT = Path(__file__).resolve().parents[1]
GIT = "https://github.com"
LFS = "https://media.githubusercontent.com/media"
LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")


class Sample(NamedTuple):
    """The first file of a repository whose path matches `pattern` and whose content matches `holds`.

    Attributes:
        name: Where it goes, under the folder of samples.
        repository: On GitHub.
        commit: The revision.
        pattern: A shell pattern, in which * also crosses folders.
        holds: A regular expression.
        levels: If above 0, the sample is the folder this many levels above that file.
        camera: Of a folder's videos, only this camera's are fetched.
        cut: Keep only the part of the file that `holds` matches, with LF line ends.
    """

    name: str
    repository: str
    commit: str
    pattern: str
    holds: str = ""
    levels: int = 0
    camera: str = ""
    cut: bool = False


def lerobot(name: str, repository: str, commit: str, holds: str, camera: str = "") -> Sample:
    return Sample(f"lerobot/{name}", repository, commit, "*meta/info.json", holds, 2, camera)


SAMPLES = [
    lerobot("g1_v21_bottle", "YifanTian07/G1-policy-train", "d1d3bb4", "Unitree_G1_Inspire", "images.cam_high"),
    lerobot("cr5_v21_wrist", "HuangJunkai2023/CR5_TCP_test", "f4783b2", r'"total_episodes":\s*81\b', "images.top"),
    lerobot("gr00t_v20_h264", "NVIDIA/GR00T-Dreams", "ec3881d", r'"total_frames":\s*2096\b'),
    lerobot("internvla_v21_av1_3cam", "InternRobotics/InternVLA-M1", "949223b", r'"total_frames":\s*1667\b'),
    lerobot("droid_v30_h264", "NVIDIA/cosmos", "aca7057", r'"total_frames":\s*722\b', "exterior_image_2_left"),
    *(
        Sample(f"video/intel_{name}", "intel-iot-devkit/sample-videos", "5797889", f"*/{name}")
        for name in ("bottle-detection.mp4", "book.mkv", "walk.mkv")
    ),
    *(Sample(f"poses/{name}", "Robbyant/lingbot-world", "HEAD", f"*/{name}/poses.npy", "", 1) for name in ("00", "01")),
    Sample("text/shakespeare.txt", "karpathy/char-rnn", "6f9487a", "*/tinyshakespeare/input.txt"),
    Sample(
        "text/frankenstein.txt",
        "GITenberg/Frankenstein_84",
        "c98a483",
        "*.txt",
        r"(?s)Frankenstein,\s+or the Modern Prometheus\s+by.*lost in darkness and distance\.\s",
        cut=True,
    ),
    *(Sample(f"dialogue/{name}", "thu-coai/DiaSafety", "5106a04", f"*/{name}") for name in ("train.json", "val.json")),
]


def default_folder() -> Path:
    """`LITLOOM_SAMPLES`, or else `samples/` in the clone, unless a folder beside the clone has the samples already."""
    chosen = os.environ.get("LITLOOM_SAMPLES")
    if chosen:
        return Path(chosen)
    beside = ROOT.parent / "shared/data"
    if beside.is_dir():
        return beside
    return ROOT / "samples"


def git(*words: object) -> bytes:
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    done = subprocess.run(["git", *map(str, words)], capture_output=True, env=environment, check=False)
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip())
    return done.stdout


class Repository:
    """One commit's files. Their paths begin with a slash."""

    def __init__(self, sample: Sample, clones: Path, git_url: str, lfs_url: str) -> None:
        self.clone = clones / sample.repository
        if not self.clone.exists():
            git("clone", "--bare", "--filter=blob:none", f"{git_url}/{sample.repository}", self.clone)
        self.commit = git("-C", self.clone, "rev-parse", "--verify", f"{sample.commit}^{{commit}}").decode().strip()
        self.lfs_url = f"{lfs_url}/{sample.repository}/{self.commit}"
        listing = git("-C", self.clone, "ls-tree", "-r", "-z", "--name-only", self.commit).decode()
        self.paths = [f"/{path}" for path in listing.split("\0") if path and ".." not in path.split("/")]

    def read(self, path: str) -> bytes:
        content = git("-C", self.clone, "cat-file", "blob", f"{self.commit}:{path[1:]}")
        pointer = LFS_POINTER.match(content)
        if pointer:
            with urllib.request.urlopen(self.lfs_url + quote(path), timeout=60) as response:
                content = response.read()
            if hashlib.sha256(content).hexdigest() != pointer[1].decode():
                raise OSError(f"{path} does not match its checksum")
        return content

    def find(self, sample: Sample) -> tuple[str, re.Match[bytes]]:
        """The path of the first file that the sample describes, and the match of `holds` in its content."""
        for path in self.paths:
            if fnmatch(path, sample.pattern):
                match = re.search(sample.holds.encode(), self.read(path))
                if match:
                    return path, match
        raise OSError(f"no file at {sample.commit} matches {sample.pattern}")

    def files_of(self, sample: Sample) -> Iterator[tuple[PurePosixPath, bytes]]:
        """Each file's path within the sample, and its content."""
        found, match = self.find(sample)
        if sample.levels == 0:
            content = match.string
            if sample.cut:
                content = match.group().replace(b"\r\n", b"\n")
            yield PurePosixPath(), content
            return
        folder = PurePosixPath(found).parents[sample.levels - 1]
        for path in map(PurePosixPath, self.paths):
            if not path.is_relative_to(folder):
                continue
            name = path.relative_to(folder)
            if is_wanted(name, sample.camera):
                yield name, self.read(str(path))


def is_wanted(name: PurePosixPath, camera: str) -> bool:
    """Whether a sample's folder keeps this file: one at its top, its tables, or a video of this camera."""
    if len(name.parts) == 1:
        return True
    if name.parts[0] == "videos":
        return camera in str(name)
    return name.parts[0] in ("meta", "data")


def fetch(samples: list[Sample], folder: Path, git_url: str = GIT, lfs_url: str = LFS) -> list[str]:
    """Return what failed. A sample appears whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    failures = []
    with tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder) as scratch:
        for sample in samples:
            target = folder / sample.name
            if target.exists():
                continue
            print(f"Fetching {sample.name} from {sample.repository}", flush=True)
            staged = Path(scratch, "staged", sample.name)
            try:
                repository = Repository(sample, Path(scratch, "clones"), git_url, lfs_url)
                for name, content in repository.files_of(sample):
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    (staged / name).write_bytes(content)
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(target)
            except OSError as error:
                failures.append(f"{sample.name} ({sample.repository}): {error}")
    return failures


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=default_folder(), help="(default: %(default)s)")
    parser.add_argument("--git-url", default=GIT, help="a mirror of the repositories (default: %(default)s)")
    parser.add_argument("--lfs-url", default=LFS, help="a mirror of their Git LFS files (default: %(default)s)")
    flags = parser.parse_args(argv)
    failures = fetch(SAMPLES, flags.out, flags.git_url, flags.lfs_url)
    if failures:
        sys.exit("\n  ".join(["These samples could not be fetched. Run this again to retry them:", *failures]))
    print(f"The samples are in {flags.out}. CONTRIBUTING.md lists their licences.")


if __name__ == "__main__":
    main()
