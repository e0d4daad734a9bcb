"""The LightningDataModules. Each takes its input as `path`, and uses built-in data without one."""

from .dialogue import DialogueDataModule
from .episodes import EpisodeDataModule
from .gym import GymDataModule
from .intervention import InterventionDataModule
from .latent import LatentDataModule
from .text import TextDataModule
from .video import VideoDataModule

__all__ = [
    "DialogueDataModule",
    "EpisodeDataModule",
    "GymDataModule",
    "InterventionDataModule",
    "LatentDataModule",
    "TextDataModule",
    "VideoDataModule",
]
