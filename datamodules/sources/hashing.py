"""Hashing a source's episode: a digest shows whether it has changed, and fingerprints recognise it even if it has."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from ...lit_models.core.errors import UserError
from ..fingerprints import built_in_fingerprints, camera_fingerprints, control_fingerprints
from .base import Source


def episode_digest(
    source: Source, episode: int, views: Sequence[str], controls: Mapping[str, np.ndarray] | None = None
) -> str:
    """Hash the episode's content. Copying the data set or appending to a shared file does not change the hash."""
    digest = hashlib.sha256()
    for view in views:
        digest.update(source.frame_checksums(episode, view))
    if not controls:
        controls = source.controls(episode)
    for key in sorted(controls):
        digest.update(controls[key].tobytes())
    return digest.hexdigest()[:32]


def episode_fingerprints(
    source: Source, episode: int, views: Sequence[str], controls: Mapping[str, np.ndarray] | None = None
) -> list[str]:
    """Return the hashes that recognise the episode in a stored split. See `datamodules/fingerprints.py`.

    A resampled video is recognised by all its frames, so that it keeps its part when the common rate changes.
    """
    is_built_in = source.root is None
    if is_built_in:
        rooms = source.settings().get("built_in") == "rooms"
        return built_in_fingerprints(rooms, episode)
    cameras = []
    if views:
        cameras = camera_fingerprints([source.recorded_checksums(episode, view) for view in views])
    if controls is None:
        try:
            controls = source.controls(episode)
        except UserError:  # A VAE trains without them.
            return cameras
    return cameras + control_fingerprints(controls)
