"""The demo's object model: whether the data suits one, whether validation chooses it, and its videos."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...callbacks.comparison import pair_comparison
from ...datamodules import ObjectDataModule
from ...datamodules.clips import Span
from ...datamodules.sources import LeRobotSet, Source
from ...lit_models import ObjectModel
from ...lit_models.core.errors import UserError
from ...lit_models.objects import ObjectWorlds
from ...lit_models.world.rendering.images import resized_pixels, scaled_to_area
from .recipes import FitArguments

MOST_SECONDS = 20
"""A video shows at most this much of an episode."""


def why_unsuited(arguments: FitArguments, root: Path) -> str | None:
    """Look for the scene, which takes seconds. Return why there is none, or None if it is worth training."""
    try:
        ObjectDataModule(root, **arguments.data).scene()
    except UserError as error:
        return str(error)
    return None


def compared_episode(model: ObjectModel, source: Source, span: Span, area: int, side: int) -> Iterator[np.ndarray]:
    """Yield an episode's recorded actions as the model plays them from its first picture, beside the truth."""
    assert isinstance(source, LeRobotSet)
    data = model.data
    assert data.view is not None
    assert data.state_keys is not None
    assert data.camera_size is not None
    size = scaled_to_area((data.camera_size[0], data.camera_size[1]), area)
    actions = source.numbers(span.episode, source.action_keys)
    states = source.numbers(span.episode, data.state_keys)
    rows = min(len(actions), round(MOST_SECONDS * source.fps))
    for row, truth in enumerate(source.frames(span.episode, data.view, 0, rows)):
        if row == 0:
            worlds = ObjectWorlds.start(model, [truth], states[:1])
        else:
            worlds = worlds.after(actions[None, row - 1 : row])
        title = "generated" if row > 0 else "given frame"
        caption = f"held-out episode {span.episode}, {row / source.fps:.1f} s"
        yield pair_comparison(worlds.pictures(size)[0], resized_pixels(truth, size), title, caption, side)


def startable(model: ObjectModel, source: Source, spans: Sequence[Span]) -> list[Span]:
    """Return the spans whose first pictures show every object."""
    assert model.data.view is not None
    return [span for span in spans if model.can_start_from(next(source.frames(span.episode, model.data.view, 0, 1)))]
