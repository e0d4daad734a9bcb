"""The source video behind a cache's latents, as its VAE saw it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..lit_models.core.errors import UserError
from .cache import Cache, time_stride
from .composite import composed_pieces
from .sources import Room, open_source


def video_frames(origin: Mapping[str, Any], latents: int) -> int:
    """How many frames that many latents decode to."""
    return 1 + (latents - 1) * time_stride(origin)


class Truth:
    """Raises `UserError` if the source of these episodes, by their number of latents, is out of reach."""

    def __init__(self, origin: Mapping[str, Any], episodes: Mapping[int, int]) -> None:
        if "views" not in origin:
            raise UserError("the cache does not record its source.")
        self.origin, self.size, root = origin, (origin["height"], origin["width"]), origin["dataset_root"]
        self.source = (
            Room(max(episodes) + 1, *self.size) if root is None else open_source(Path(root), origin.get("action_keys"))
        )
        self.source.require_views(origin["views"])
        self.step = origin.get("frame_stride", 1)
        for episode, latents in episodes.items():
            if self.source.lengths.get(episode, 0) <= (video_frames(origin, latents) - 1) * self.step:
                raise UserError(f"{root} no longer holds episode {episode}.")
            for view in origin["views"]:
                self.source.check(episode, view)
            record = Cache(origin["cache"]).record(episode) if root and origin["cache"] else {}
            if record and not self.source.matches(record, episode, origin["views"]):
                raise UserError(f"episode {episode} of {root} has changed since it was cached.")

    def frames(self, episode: int, start: int, stop: int) -> Iterator[Tensor]:
        """The frames [n,3,H,W] in [-1,1], a few at a time, from latent `start`'s to those of the one before `stop`."""
        first, count = start * time_stride(self.origin) * self.step, video_frames(self.origin, stop - start)
        end = first + (count - 1) * self.step + 1
        readers = [self.source.every(self.step, episode, view, first, end) for view in self.origin["views"]]
        return composed_pieces(readers, (min(16, count - done) for done in range(0, count, 16)), *self.size)
