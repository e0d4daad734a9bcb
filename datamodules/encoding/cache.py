"""The cache folder, as docs/caches.md describes it: its files, and how each is written and read."""

import copy
import io
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from filelock import FileLock

from ...lit_models.core.errors import UserError, require_at_least, require_choice
from ...lit_models.core.io.atomic import atomic_write, remove_leftovers
from ...lit_models.core.io.checkpoint import write_json
from ...lit_models.core.io.locks import join_jobs
from ...lit_models.encoding.layouts import LAYOUTS
from ...lit_models.world.data.origin import DataMetadata
from ..episode_lists import parse_episodes
from ..formats.text_files import read_object, whole_number
from .versions import has_latent_settings

FORMAT_VERSION = 2
"""Only a cache in the `separate` layout is written as version 2, so that earlier releases open every other one."""
SINGLE_FRAME_FOLDER = "lone_latents"
"""The folder of single-frame latents: each causal latent's last frame encoded alone, like a rollout's first frame."""
ARRAY_ERRORS = (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error, NotImplementedError)
"""What NumPy raises for a damaged file."""
RECORD_BYTES = 4096
_COMMENT_OFFSET = 18
"""The bytes between the signature that ends a zip file's directory and its comment."""
NPY_HEADER_BYTES = 128
"""NumPy pads the header of a four-dimensional array to this size."""


class Cache:
    """One cache folder. Several jobs may write to it at once."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser().absolute()
        self._jobs: BinaryIO | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_jobs": None}

    def join(self) -> bool:
        """Register as an active job on this folder until `leave`. Return whether there is no other active job."""
        self.leave()
        self._jobs, alone = join_jobs(self.root / ".jobs")
        return alone

    def leave(self) -> None:
        if self._jobs is not None:
            self._jobs.close()
        self._jobs = None

    def latents_path(self, episode: int, folder: str = "latents") -> Path:
        return self.root / folder / f"episode_{episode:06d}.npy"

    def controls_path(self, episode: int) -> Path:
        return self.root / "controls" / f"episode_{episode:06d}.npz"

    def files(self, episode: int) -> list[Path]:
        """The files that an episode may have, beginning with the one that marks it as finished."""
        return [
            self.controls_path(episode),
            self.latents_path(episode),
            self.latents_path(episode, SINGLE_FRAME_FOLDER),
        ]

    def remove(self, episode: int) -> None:
        for path in self.files(episode):
            path.unlink(missing_ok=True)

    def episodes(self, folder: str = "latents") -> list[int]:
        """The episodes that have latents, ascending."""
        return _numbered(self.root / folder, "npy")

    def episodes_with_controls(self) -> list[int]:
        return _numbered(self.root / "controls", "npz")

    def remove_leftovers(self) -> None:
        for folder in (self.root, self.root / "latents", self.root / "controls", self.root / SINGLE_FRAME_FOLDER):
            remove_leftovers(folder)

    # cache.json

    def header(self) -> dict[str, Any]:
        """Return the content of cache.json, or an empty dictionary for a third-party cache that has none."""
        path = self.root / "cache.json"
        if not path.exists():
            return {}
        header = read_object(path)
        version = whole_number(header, "format_version", str(path))
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {version}, and this litloom reads up to {FORMAT_VERSION}. Upgrade litloom."
            )
        if has_latent_settings(header):
            _check_settings(header["latents"], f"{path}: latents")
        return header

    @contextmanager
    def editing_header(self) -> Iterator[dict[str, Any]]:
        """Change cache.json under a lock, so that jobs which start together cannot both claim the folder."""
        if self.root.is_file():
            raise UserError(f"{self.root} is a file. Give a folder for the cache.")
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(self.root / ".lock"):
            before = self.header()
            header = {"format_version": 1, **copy.deepcopy(before)}
            yield header
            is_separate = header.get("latents", {}).get("layout") == "separate"
            header["format_version"] = FORMAT_VERSION if is_separate else 1
            if header != before:
                with atomic_write(self.root / "cache.json") as file:
                    file.write(json.dumps(header, indent=2).encode() + b"\n")

    def settings(self) -> dict[str, Any]:
        """Return the encoding settings and the source. Without cache.json, assume one latent per frame."""
        header = self.header()
        return {"mode": "frames", "dataset_root": header.get("dataset_root"), **header.get("latents", {})}

    def origin(self) -> DataMetadata:
        return DataMetadata.from_dict({"cache": str(self.root.resolve()), **self.settings()})

    def requested_episodes(self) -> list[int]:
        """Return the episodes requested by all jobs and shards so far, including any that have no latents yet."""
        listed = self.header().get("episodes")
        if not listed:
            return []
        try:
            return parse_episodes(str(listed))
        except UserError as error:
            raise UserError(f"{self.root / 'cache.json'}: episodes: {error}.") from error

    # Latents

    def latents(self, episode: int, folder: str = "latents") -> np.ndarray:
        """Memory-map an episode's latents [N,C,h,w]."""
        path = self.latents_path(episode, folder)
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except ARRAY_ERRORS as error:
            raise UserError(f"{path} is damaged ({error}). Delete it and run `litloom cache` again.") from error
        if not isinstance(array, np.memmap) or array.ndim != 4 or array.dtype.kind != "f" or not array.size:
            raise UserError(f"{path} does not hold float latents [N,C,h,w]. Delete it and run `litloom cache` again.")
        # NumPy's memory map keeps its file open, so a large cache would exceed the open-file limit. Torch's does not.
        mapped = torch.from_file(str(path), shared=False, size=array.offset + array.nbytes, dtype=torch.uint8)
        return np.ndarray(array.shape, array.dtype, mapped.numpy(), array.offset, array.strides)

    def shape(self, episode: int) -> tuple[int, ...]:
        """Return the latents' shape from the .npy header and file size, 30 times faster than calling `latents`."""
        path = f"{self.root}/latents/episode_{episode:06d}.npy"  # Building a `Path` takes longer than the reading.
        with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:  # noqa: PTH123
            shape, file_size = _parse_latents_header(file.read(NPY_HEADER_BYTES))
            if os.fstat(file.fileno()).st_size >= file_size:
                return shape
        return self.latents(episode).shape  # This names the fault, if there is one.

    @contextmanager
    def writing_latents(
        self, episode: int, shape: tuple[int, ...], folder: str = "latents"
    ) -> Iterator[Callable[[np.ndarray], int]]:
        """Stream float16 latents to an episode's file. Yields an `append` function that returns the running CRC-32."""
        with atomic_write(self.latents_path(episode, folder)) as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": shape})
            start = file.tell()
            checksum = 0

            def append(latents: np.ndarray) -> int:
                nonlocal checksum
                data = latents.astype("<f2", copy=False).tobytes()
                file.write(data)
                checksum = zlib.crc32(data, checksum)
                return checksum

            yield append
            if file.tell() - start != 2 * math.prod(shape):
                raise UserError(f"The VAE did not return the {list(shape)} latents that its strides promise.")

    # Controls

    def controls(self, episode: int) -> dict[str, np.ndarray]:
        """Return an episode's controls, one row per video frame, or an empty dictionary if it has no file."""
        path = self.controls_path(episode)
        if not path.exists():
            return {}
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                return dict(arrays)
        except ARRAY_ERRORS as error:
            raise UserError(f"{path} is damaged ({error}). Delete it and run `litloom cache` again.") from error

    def write_controls(self, episode: int, controls: Mapping[str, Any], record: Mapping[str, Any]) -> None:
        """Write the controls. `record` goes in the zip comment, and marks the episode's latents as complete."""
        with atomic_write(self.controls_path(episode)) as file:
            np.savez(file, allow_pickle=False, **controls)
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = json.dumps(record).encode()

    def record(self, episode: int) -> dict[str, Any]:
        """Return the `episode_record` and the latents' `shape` and `crc32`, or {} for an unfinished episode.

        The comment is read from the end of the file, which is several times as fast as opening the archive.
        """
        try:
            with open(f"{self.root}/controls/episode_{episode:06d}.npz", "rb", buffering=0) as file:  # noqa: PTH123
                size = os.fstat(file.fileno()).st_size
                file.seek(max(0, size - RECORD_BYTES))
                tail = file.read(RECORD_BYTES)
            _, _, end_of_directory = tail.rpartition(b"PK\x05\x06")
            return json.loads(end_of_directory[_COMMENT_OFFSET:])
        except ARRAY_ERRORS:
            return {}

    # The VAE's split

    def vae_split(self) -> dict[str, Any] | None:
        """Return the record of the episodes that the VAE trained on, if litloom trained it."""
        path = self.root / "vae_split.json"
        if not path.exists():
            return None
        return read_object(path)

    def remove_vae_split(self) -> None:
        (self.root / "vae_split.json").unlink(missing_ok=True)

    def write_vae_split(self, record: Mapping[str, Any] | None) -> None:
        """Keep the VAE's record here, since a world model may be trained where the VAE is out of reach."""
        if record is not None and record != self.vae_split():
            write_json(self.root / "vae_split.json", record)


@lru_cache(maxsize=16_384)
def _parse_latents_header(header: bytes) -> tuple[tuple[int, ...], int]:
    """Return the shape and the file size that a .npy header declares. Raise `ValueError` unless it is of latents.

    NumPy's parser is slow beside reading the header, and episodes of one length have the same one, so it is cached.
    """
    stream = io.BytesIO(header)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("not version 1.0 of the format")
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if len(shape) != 4 or min(shape) < 1 or dtype.kind != "f":
        raise ValueError("not float latents")
    return shape, stream.tell() + dtype.itemsize * math.prod(shape)


def _numbered(folder: Path, suffix: str) -> list[int]:
    if not folder.is_dir():
        return []
    pattern = re.compile(rf"episode_(\d{{6,}})\.{suffix}")
    episodes = []
    for name in os.listdir(folder):  # noqa: PTH208
        match = pattern.fullmatch(name)
        if match:
            episodes.append(int(match[1]))
    return sorted(episodes)


def _check_settings(settings: Any, place: str) -> None:
    """Validate the settings that map latents to frames. A wrong one would misalign latents and controls."""
    if not isinstance(settings, dict) or not isinstance(settings.get("vae", {}), dict):
        raise UserError(f"{place} and its vae must be JSON objects. Restore the file, or cache again.")
    require_choice(f"{place}: mode", settings.get("mode", "frames"), ("frames", "clip"))
    _check_cameras(settings, place)
    for key in ("height", "width"):
        if key in settings:
            settings[key] = whole_number(settings, key, place)
    if settings.get("mode") == "clip":
        vae = settings.get("vae", {})
        vae["time_stride"] = whole_number(vae, "time_stride", place)
        require_at_least(1, **{f"{place}: time_stride": vae["time_stride"]})
    fps = settings.get("fps", 0)
    if not isinstance(fps, int | float) or not 0 <= fps < math.inf:
        raise UserError(f"{place}: fps is {fps!r}; it must be a number.")


def _check_cameras(settings: Mapping[str, Any], place: str) -> None:
    layout = settings.get("layout", "composite")
    require_choice(f"{place}: layout", layout, LAYOUTS)
    views = settings.get("views")
    count = len(views) if isinstance(views, list) else 0
    if layout == "separate" and count < 2:
        raise UserError(f"{place}: the separate layout needs two or more views. Restore the file, or cache again.")
    sizes = settings.get("camera_sizes")
    if sizes is None:
        return
    if not isinstance(sizes, list) or len(sizes) != count or not all(map(_is_size, sizes)):
        raise UserError(
            f"{place}: camera_sizes is {sizes!r}; it must be a [height, width] for each of the views. Delete it, and "
            "run `litloom cache` again."
        )


def _is_size(size: Any) -> bool:
    return isinstance(size, list) and len(size) == 2 and all(isinstance(side, int) and side > 0 for side in size)


def time_stride(settings: Mapping[str, Any]) -> int:
    """Return the number of video frames per latent after the first."""
    if settings["mode"] != "clip":
        return 1
    return settings["vae"]["time_stride"]


def denormalize_intrinsics(controls: Mapping[str, np.ndarray], height: int, width: int) -> dict[str, np.ndarray]:
    """Convert a source's controls to the cache's form, whose intrinsics are in pixels of the encoded frame."""
    converted = dict(controls)
    if "intrinsic" in controls:
        converted["intrinsic"] = controls["intrinsic"] * np.array([[width], [height], [1]])
    return converted
