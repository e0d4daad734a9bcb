"""Reward and success, judged from a robot's cameras. An object model's judge shares the loss and the scores."""

from .batch import RewardBatch, labels_of
from .module import RewardModel
from .scores import judge_loss, judge_metrics, judge_scores
from .verdict import describe_judge

__all__ = ["RewardBatch", "RewardModel", "describe_judge", "judge_loss", "judge_metrics", "judge_scores", "labels_of"]
