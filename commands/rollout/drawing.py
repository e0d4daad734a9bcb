"""Drawing a rollout's frames as `Simulator.observe` does, for a video."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from ...lit_models import Simulator
from ...lit_models.world.rendering.images import resized_pixels, size_of
from ...lit_models.world.rendering.renderer import VIDEO_AREA
from .footage import RolloutStart


class DrawnRollouts:
    """Generates rollouts, and keeps count of how much of their pictures is only the enlarged prediction."""

    def __init__(self, simulator: Simulator, area: int = VIDEO_AREA) -> None:
        self.simulator = simulator
        self.area = area
        self._enlarged_shares: list[float] = []

    def pictures(self, beginning: RolloutStart, latents: int, seed: int = 0) -> Iterator[np.ndarray]:
        """Yield the pictures of a rollout of this many latents, from its given frames on, with the cameras tiled."""
        simulator = self.simulator
        frames = simulator.clips.video(beginning.batch, latents, beginning.picture, seed)
        given_latents = beginning.batch["video"].shape[1]
        given = list(islice(frames, simulator.model.origin.pictures(given_latents)))
        renderer = simulator.renderer
        if beginning.cameras is not None:
            renderer = renderer.starting_from(beginning.cameras, given[-1])
        simulator.warn_if_without_references(renderer, given[-1])
        for frame in chain(given, frames):
            picture, enlarged_share = renderer.video_frame(frame, self.area)
            self._enlarged_shares.append(enlarged_share)
            yield picture

    def describe(self) -> list[str]:
        """Say how much the reference frames could not draw, if the model has any."""
        if all(camera.references is None for camera in self.simulator.renderer.cameras.values()):
            return []
        share = np.mean(self._enlarged_shares)
        return [f"{share:.1%} of the pixels show the model's own frames enlarged, where no real picture fitted."]


def paired(pictures: Iterator[np.ndarray], truth: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each picture with the true one, at the same size."""
    for picture, true_picture in zip(pictures, truth, strict=True):
        yield picture, resized_pixels(true_picture, size_of(picture))
