"""The demo's mp4 and GIF, which show rollouts of held-out episodes beside the ground truth."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image

from ...callbacks.comparison import SMALLEST_SIDE, pair_comparison
from ...datamodules.clips import Span
from ...datamodules.formats.video_files import write_video
from ...datamodules.sources import Source
from ...lit_models import ObjectModel
from ...lit_models.core.io.atomic import atomic_write
from ...lit_models.world.geometry.cameras import label_name
from ..rollout.drawing import DrawnRollouts, paired
from ..rollout.footage import ModelFootage
from .objects import compared_episode

EPISODES = 4
MOST_PICTURES = 150
MOST_GIF_FPS = 10
VIDEO_SIDE = 192
COMPARED_AREA = 288 * 384
PREVIEW_AREA = 192 * 256
"""The most pixels of each camera in the mp4 and in the GIF."""


def _compared(footage: ModelFootage, drawn: DrawnRollouts, span: Span, side: int) -> Iterator[np.ndarray]:
    """Yield a rollout from one frame beside the ground truth, captioned with the time or the camera command."""
    origin = footage.model.origin
    start = span.start * origin.rows_per_latent
    beginning = footage.episode(span.episode, start)
    latents = min(beginning.latents or 1, 1 + MOST_PICTURES // origin.time_stride)
    actions = beginning.batch.get("action")
    pictures = drawn.pictures(beginning, latents)
    truth = footage.truth(span.episode, latents, start)
    name = "held-out end of episode" if span.start else "held-out episode"
    for frame, pair in enumerate(paired(pictures, truth)):
        title = "generated" if frame > 0 else "given frame"
        caption = f"{name} {span.episode}, {frame / origin.picture_fps:.1f} s"
        if frame > 0 and actions is not None and actions.ndim == 2:
            latent = math.ceil(frame / origin.time_stride)
            caption = label_name(int(actions[0, latent]))
        yield pair_comparison(*pair, title, caption, side)


def held_out(footage: ModelFootage, spans: Sequence[Span]) -> list[Span]:
    """Pick a few evenly spaced test spans. If there are none, use the checkpoint's held-out episodes."""
    if not spans:
        first = footage.default_episode()
        episodes = footage.model.origin.held_out
        if not episodes:
            episodes = [first]
        spans = [Span(episode, 0, 0) for episode in episodes]
    stride = math.ceil(len(spans) / EPISODES)
    return list(spans[::stride])


def write_comparison(footage: ModelFootage, path: Path, spans: Sequence[Span]) -> None:
    drawn = DrawnRollouts(footage.simulator, COMPARED_AREA)
    frames = chain.from_iterable(_compared(footage, drawn, span, VIDEO_SIDE) for span in held_out(footage, spans))
    write_video(path, frames, footage.model.origin.picture_fps)
    for line in drawn.describe():
        print(f"{path}: {line}")


def write_preview(footage: ModelFootage, path: Path, spans: Sequence[Span]) -> None:
    """Write the first held-out episode as a GIF."""
    first_span = held_out(footage, spans)[0]
    frames = _compared(footage, DrawnRollouts(footage.simulator, PREVIEW_AREA), first_span, SMALLEST_SIDE)
    _write_gif(path, frames, footage.model.origin.picture_fps)


def write_object_videos(model: ObjectModel, source: Source, spans: Sequence[Span], mp4: Path, gif: Path) -> None:
    """Write the same two files for an object model."""
    shown = spans[:: math.ceil(len(spans) / EPISODES)]
    episodes = (compared_episode(model, source, span, COMPARED_AREA, VIDEO_SIDE) for span in shown)
    write_video(mp4, chain.from_iterable(episodes), source.fps)
    step = math.ceil(source.fps / MOST_GIF_FPS)
    frames = compared_episode(model, source, shown[0], PREVIEW_AREA, SMALLEST_SIDE)
    _write_gif(gif, islice(frames, 0, None, step), source.fps / step)


def _write_gif(path: Path, frames: Iterator[np.ndarray], fps: float) -> None:
    pictures = [Image.fromarray(frame).quantize(method=Image.Quantize.MAXCOVERAGE) for frame in frames]
    with atomic_write(path) as file:
        pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=1000 / fps, loop=0)
