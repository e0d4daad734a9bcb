"""The LightningDataModules. Each takes its input as `path`, and uses built-in data without one."""

from .episodes import EpisodeDataModule
from .latent import LatentDataModule
from .text import TextDataModule
from .video import VideoDataModule

__all__ = ["EpisodeDataModule", "LatentDataModule", "TextDataModule", "VideoDataModule"]
