"""The VAE's data sets: video clips, stacks of images, a mixture of both, and whole videos in chunks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import center_crop, resize

from ...lit_models.core.errors import UserError, fault_list, warn
from ...lit_models.encoding import compose, read_resized
from ..clips import Span, Windows
from ..formats.video_files import thread_map
from ..loader import Batch, Order, SampleKey, shuffled
from ..sources import Source


def resize_to_cover(frame: np.ndarray, height: int, width: int) -> Tensor:
    """Scale uint8 [H,W,3] until it just covers height×width, and cut out the centre, as [3,height,width]."""
    scale = max(height / frame.shape[0], width / frame.shape[1])
    size = [max(height, round(frame.shape[0] * scale)), max(width, round(frame.shape[1] * scale))]
    pixels = resize(torch.from_numpy(frame).permute(2, 0, 1), size, InterpolationMode.BICUBIC, antialias=True)
    return center_crop(pixels, [height, width])


def _as_video(frames: Tensor) -> Tensor:
    """uint8 [B,T,3,H,W] to [B,3,T,H,W] in [-1,1]."""
    return frames.transpose(1, 2) / 127.5 - 1


@dataclass(frozen=True)
class ResampledSource:
    """A source resampled to the training size and frame rate. Its spans count frames after subsampling.

    With `as_cached`, frames are resized without cropping. With `composed` too, those cameras' frames are tiled into
    one, and a span's `view` is ignored.
    """

    source: Source
    size: tuple[int, int]
    target_fps: float | None
    as_cached: bool = False
    composed: Sequence[str] = ()

    def step(self, episode: int) -> int:
        if self.target_fps is None:
            return 1
        return max(1, int(self.source.rate(episode) / self.target_fps))

    def length(self, episode: int) -> int:
        return math.ceil(self.source.lengths[episode] / self.step(episode))

    def views(self, span: Span) -> Sequence[str]:
        """Return the cameras that a span's frames are read from."""
        if self.composed:
            return self.composed
        return [span.view]

    def name(self, span: Span) -> str:
        return str(self.source.files(span.episode, self.views(span)))

    def decode(self, span: Span) -> Tensor:
        """uint8 [T,3,H,W]."""
        step = self.step(span.episode)
        first = span.start * step
        last = (span.stop - 1) * step
        readers = self.readers(span, step, first, last + 1)
        return self.take(readers, span.length)

    def readers(self, span: Span, step: int, start: int, stop: int) -> list[Iterator[np.ndarray]]:
        return [self.source.every(step, span.episode, view, start, stop) for view in self.views(span)]

    def take(self, readers: Sequence[Iterator[np.ndarray]], count: int) -> Tensor:
        """Read the next `count` frames as uint8 [count,3,H,W]."""
        if not self.as_cached:
            return torch.stack([resize_to_cover(frame, *self.size) for frame in islice(readers[0], count)])
        pictures = compose([read_resized(frames, count, *self.size) for frames in readers])
        return ((pictures + 1) * 127.5).round().byte()


class BadFiles:
    """Warns about each file that fails to decode, and stops the run once more than `limit` have failed."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.faults: dict[str, str] = {}

    def add(self, name: str, fault: str) -> None:
        if name not in self.faults:
            self.faults[name] = fault
            if len(self.faults) > self.limit:
                heading = f"{len(self.faults)} file(s) have failed, and --data.max_bad_files is {self.limit}"
                raise UserError(fault_list(heading, list(self.faults.values())))
            warn(f"{fault} Going on without what fails: {len(self.faults)} bad file(s) of {self.limit} allowed.")


class Clips:
    """Fixed-length clips from a list of spans. An image is a span of one frame.

    Args:
        footage: The source to read from.
        spans: The spans to cover.
        frames: Frames per clip.
        crop: The side of the random square crop taken in training, or None.
    """

    def __init__(self, footage: ResampledSource, spans: Sequence[Span], frames: int, crop: int | None) -> None:
        self.footage = footage
        self.windows = Windows(spans, frames)
        self.crop = crop
        self.kept: dict[tuple[int, str], tuple[int, Tensor]] = {}
        """Decoded spans, with their first frame's number."""

    def __len__(self) -> int:
        return len(self.windows)

    def keep(self, bad_files: BadFiles) -> None:
        """Decode all spans into memory.

        A damaged span is read from disk instead, so its intact clips are still used.
        """

        def decode(span: Span) -> Tensor | UserError:
            try:
                return self.footage.decode(span)
            except UserError as error:
                return error

        for span, found in zip(self.windows.spans, thread_map(decode, self.windows.spans), strict=True):
            if isinstance(found, UserError):
                bad_files.add(self.footage.name(span), str(found))
            else:
                self.kept[span.episode, span.view] = (span.start, found)

    def take(self, key: SampleKey, faults: dict[str, str], limit: int) -> tuple[Tensor, bool]:
        """Return a clip as uint8 [T,3,H,W], and whether it replaces one that failed. Failures are added to `faults`."""
        for tried in chain([key], self._stand_ins(key, limit + 1)):
            window = self.windows[tried]
            try:
                clip = self._cropped(self._frames(window), key.draw)
                is_stand_in = tried is not key
                return clip, is_stand_in
            except UserError as error:
                faults[self.footage.name(window)] = str(error)
        raise UserError(fault_list("No file that was tried can be read", list(faults.values())))

    def _stand_ins(self, key: SampleKey, count: int) -> Iterator[SampleKey]:
        """Yield the first clips of up to `count` spans, from the one after this clip's."""
        firsts = self.windows.firsts[:-1]
        following = int(firsts.searchsorted(key.item, side="right"))
        for offset in range(min(len(firsts), count)):
            span = (following + offset) % len(firsts)
            yield SampleKey(int(firsts[span]), draw=None)

    def _frames(self, window: Span) -> Tensor:
        if (window.episode, window.view) not in self.kept:
            return self.footage.decode(window)
        first, frames = self.kept[window.episode, window.view]
        return frames[window.start - first : window.stop - first]

    def _cropped(self, clip: Tensor, draw: int | None) -> Tensor:
        if self.crop is None or draw is None:
            return clip
        positions = [max(0, side - self.crop) + 1 for side in clip.shape[-2:]]
        top, left = np.random.default_rng(draw).integers(positions)
        return clip[..., top : top + self.crop, left : left + self.crop]


class VideoImageDataset:
    """A data set of `VideoBatch`es. A batch holds either video clips or images, and the clips are indexed first.

    Args:
        videos: The clips, if there are any.
        images: The images, if there are any.
        stacked: Images stacked into one training sample.
        bad_files: Records each decoding failure.
    """

    def __init__(self, videos: Clips | None, images: Clips | None, stacked: int, bad_files: BadFiles) -> None:
        self.videos = videos
        self.images = images
        self.stacked = stacked
        self.bad_files = bad_files
        self.video_count = 0 if videos is None else len(videos)
        self.image_count = 0 if images is None else len(images)
        self.sections = [self.video_count]

    def __len__(self) -> int:
        return self.video_count + self.image_count

    def __getitem__(self, keys: Sequence[SampleKey]) -> Batch:
        if keys[0].item < self.video_count:
            identifier = "video"
            clips = self.videos
            sample_keys = [[key] for key in keys]
        else:
            identifier = "image"
            clips = self.images
            sample_keys = [self._stacked_keys(key) for key in keys]
        assert clips is not None

        faults: dict[str, str] = {}
        samples = []
        replaced = []
        for part_keys in sample_keys:
            parts = [clips.take(key, faults, self.bad_files.limit) for key in part_keys]
            frames, is_stand_in = zip(*parts, strict=True)
            samples.append(torch.cat(frames))
            replaced.append(is_stand_in[0])

        batch: Batch = {"video": _as_video(torch.stack(samples)), "identifier": identifier}
        if clips.footage.composed:
            batch["views"] = len(clips.footage.composed)
        if faults:
            batch["faults"] = faults
            batch["filler"] = torch.tensor(replaced)
        return batch

    def _stacked_keys(self, key: SampleKey) -> list[SampleKey]:
        """Return the keys of a sample's images: its own, and in training random others."""
        keys = [key._replace(item=key.item - self.video_count)]
        if key.draw is None:
            return keys
        rng = np.random.default_rng([key.draw, 1])
        others = rng.integers([self.image_count, 2**62], size=(self.stacked - 1, 2))
        for item, draw in others.tolist():
            keys.append(SampleKey(item, draw))
        return keys

    def received(self, batch: Batch) -> None:
        for name, fault in batch.pop("faults", {}).items():
            self.bad_files.add(name, fault)

    def order(self, seed: int, per_update: int, image_ratio: float | None) -> Order:
        """Interleave image updates evenly with video updates. An update has one kind on all ranks and micro-batches."""
        videos = self.video_count
        images = self.image_count
        if not (videos and images):
            return shuffled(videos + images, seed)
        if image_ratio is None:
            ratio = images / (images + videos * self.stacked)
        else:
            ratio = image_ratio
        clips = shuffled(videos, seed)
        pictures = shuffled(images, seed, 1)

        def key(sample: int) -> SampleKey:
            update, place = divmod(sample, per_update)
            earlier_image_updates = math.floor(update * ratio)
            is_image_update = math.floor((update + 1) * ratio) > earlier_image_updates
            if is_image_update:
                picture = pictures(earlier_image_updates * per_update + place)
                return picture._replace(item=videos + picture.item)
            earlier_video_updates = update - earlier_image_updates
            return clips(earlier_video_updates * per_update + place)

        return key


class ChunkedVideoLoader:
    """Yields each whole file in consecutive chunks, one per batch: 1 + `frames` frames, then `frames` at a time."""

    def __init__(self, files: Sequence[tuple[ResampledSource, Span, str]], frames: int, bad_files: BadFiles) -> None:
        self.files = files
        self.frames = frames
        self.bad_files = bad_files

    def __len__(self) -> int:
        return sum(len(self._starts(span)) for _, span, _ in self.files)

    def _starts(self, span: Span) -> list[int]:
        return [0, *range(1 + self.frames, span.stop, self.frames)]

    def __iter__(self) -> Iterator[Batch]:
        for footage, span, identifier in self.files:
            try:
                yield from self._pieces(footage, span, identifier)
            except UserError as error:
                self.bad_files.add(footage.name(span), str(error))

    def _pieces(self, footage: ResampledSource, span: Span, identifier: str) -> Iterator[Batch]:
        source = footage.source
        starts = self._starts(span)
        readers = footage.readers(span, 1, 0, span.stop)
        name = source.label(span.episode, span.view)
        for start, stop in pairwise([*starts, span.stop]):
            piece = footage.take(readers, stop - start)
            yield {
                "video": _as_video(piece[None]),
                "identifier": identifier,
                "name": name,
                "start": start,
                "last": stop == span.stop,
                "fps": source.rate(span.episode),
            }
