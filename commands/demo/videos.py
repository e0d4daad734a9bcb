"""The demo's mp4 and GIF, which show rollouts of held-out episodes beside the ground truth."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from ...callbacks.comparison import SMALLEST_SIDE, comparison
from ...datamodules.clips import Span
from ...datamodules.formats.video_files import write_video
from ...lit_models.core.io.atomic import atomic_write
from ...lit_models.world.geometry.cameras import label_name
from ..rollout.source import Rollout

EPISODES = 4
MOST_PICTURES = 150
VIDEO_SIDE = 288


def _compared(model: Rollout, span: Span, side: int) -> Iterator[np.ndarray]:
    """Yield a rollout from one frame beside the ground truth, captioned with the time or the camera command."""
    origin = model.model.origin
    start = span.start * origin.rows_per_latent
    beginning = model.episode(span.episode, start)
    latents = min(beginning.latents or 1, 1 + MOST_PICTURES // origin.time_stride)
    actions = beginning.batch.get("action")
    pairs = zip(model.generate(beginning, latents), model.truth(span.episode, latents, start), strict=True)
    for frame, pair in enumerate(pairs):
        caption = f"held-out episode {span.episode}, {frame / origin.picture_fps:.1f} s"
        if frame and actions is not None and actions.ndim == 2:
            caption = label_name(int(actions[0, -(-frame // origin.time_stride)]))
        yield comparison([pair], ["generated" if frame else "given frame", "truth"], [caption], side)


def held_out(model: Rollout, spans: Sequence[Span]) -> list[Span]:
    """Pick a few evenly spaced test spans. If there are none, use the checkpoint's held-out episodes."""
    if not spans:
        first = model.default_episode()
        spans = [Span(episode, 0, 0) for episode in model.model.origin.held_out or [first]]
    return list(spans[:: -(-len(spans) // EPISODES)])


def write_comparison(model: Rollout, path: Path, spans: Sequence[Span]) -> None:
    frames = chain.from_iterable(_compared(model, span, VIDEO_SIDE) for span in held_out(model, spans))
    write_video(path, frames, model.model.origin.picture_fps)


def write_preview(model: Rollout, path: Path, spans: Sequence[Span]) -> None:
    """Write the first held-out episode as a GIF."""
    frames = _compared(model, held_out(model, spans)[0], SMALLEST_SIDE)
    pictures = [Image.fromarray(frame).quantize(128, dither=Image.Dither.NONE) for frame in frames]
    with atomic_write(path) as file:
        duration = 1000 / model.model.origin.picture_fps
        pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=duration, loop=0)
