"""Reading the source video of a cache's latents, preprocessed as it was for the VAE."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from ...lit_models.core.errors import UserError
from ...lit_models.core.io.export_paths import is_hidden
from ...lit_models.world.data.origin import DataMetadata
from ..sources import Source, built_in, open_source
from ..sources.choosing import require_views
from .cache import Cache
from .records import EpisodeRecords

PIECE_FRAMES = 16


class SourceVideo:
    """Reads the source frames of cached episodes.

    Raises `UserError` if the source is unavailable or has changed. `episodes` maps each episode to the number of
    latents whose frames are needed.
    """

    def __init__(self, origin: DataMetadata, episodes: Mapping[int, int]) -> None:
        if origin.views is None or origin.height is None or origin.width is None:
            raise UserError("the cache does not record its source.")
        if is_hidden(origin.dataset_root):
            raise UserError("an export does not record where its data set is.")
        self.origin = origin
        self.views = origin.views
        self._resized = (origin.height, origin.width)
        self.size = origin.cameras.picture_size(*self._resized)
        """The height and width of the model's picture, which holds all the cameras."""
        root = origin.dataset_root
        self.source: Source
        if root is None:
            self.source = built_in(origin.built_in == "rooms", max(episodes) + 1, *self._resized)
        else:
            self.source = open_source(Path(root), origin.action_keys)
        require_views(self.source, self.views)
        self._records: EpisodeRecords | None = None
        if root and origin.cache:
            self._records = EpisodeRecords(Cache(origin.cache))
        for episode, latents in episodes.items():
            self._require_episode(episode, latents)

    def _require_episode(self, episode: int, latents: int) -> None:
        root = self.origin.dataset_root
        last_frame = (latents - 1) * self.origin.rows_per_latent
        if self.source.lengths.get(episode, 0) <= last_frame:
            raise UserError(f"{root} no longer holds episode {episode}.")
        if self._records is not None and self._records[episode]:
            if not self._records.matches(self.source, episode, self.views):
                raise UserError(f"episode {episode} of {root} is not what was cached. Run `litloom cache` again.")
            self._records.cut_as_cached(self.source, episode, self.views)
        for view in self.views:
            self.source.check(episode, view)

    def frames(self, episode: int, start: int, stop: int, offset: int = 0) -> Iterator[Tensor]:
        """Yield the frames [n,3,H,W] in [-1,1] of latents `start` to `stop` (exclusive), a few at a time.

        `offset` has the same meaning as in `Span`.
        """
        count = self.origin.pictures(stop - start)
        readers = [self.camera_frames(view, episode, start, stop, offset) for view in self.views]
        piece_lengths = [min(PIECE_FRAMES, count - done) for done in range(0, count, PIECE_FRAMES)]
        return self.origin.cameras.read_pieces(readers, piece_lengths, *self._resized)

    def camera_frames(self, view: str, episode: int, start: int, stop: int, offset: int = 0) -> Iterator[np.ndarray]:
        """Like `frames`, but yield one camera's frames at their own size, as uint8 [H,W,3]."""
        origin = self.origin
        if self._records is not None:
            self._records.cut_as_cached(self.source, episode, self.views)
        first = offset + start * origin.rows_per_latent
        end = offset + (stop - 1) * origin.rows_per_latent + 1
        return self.source.every(origin.frame_stride or 1, episode, view, first, end)

    def cameras(self, episode: int, start: int, stop: int, offset: int = 0) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield every camera's picture of each frame."""
        readers = [self.camera_frames(view, episode, start, stop, offset) for view in self.views]
        return zip(*readers, strict=True)
