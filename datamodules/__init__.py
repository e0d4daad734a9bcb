"""The LightningDataModules. Each takes its input as `path`, and uses built-in data without one."""

from .base import ResumableDataModule
from .detector.module import DialogueDataModule
from .encoding.module import EpisodeDataModule
from .intervention.module import InterventionDataModule
from .memory_lm.module import TextDataModule
from .objects.module import ObjectDataModule
from .ppo.module import GymDataModule
from .reward.module import RewardDataModule
from .state.module import StateDataModule
from .video_vae.module import VideoDataModule
from .world.module import LatentDataModule

__all__ = [
    "DialogueDataModule",
    "EpisodeDataModule",
    "GymDataModule",
    "InterventionDataModule",
    "LatentDataModule",
    "ObjectDataModule",
    "ResumableDataModule",
    "RewardDataModule",
    "StateDataModule",
    "TextDataModule",
    "VideoDataModule",
]
