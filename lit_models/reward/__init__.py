"""Reward and success, judged from a robot's cameras."""

from .batch import RewardBatch
from .module import RewardModel

__all__ = ["RewardBatch", "RewardModel"]
