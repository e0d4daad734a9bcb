"""Reward and success, judged from where the objects are."""

from itertools import combinations

import torch
from torch import Tensor, nn

from .layers import mlp


class Judge(nn.Module):
    """An MLP of the objects' poses. It does not see the robot, so it cannot reward a hand that only mimes the task.

    Args:
        size: The pictures' height and width.
        objects: The number of objects.
        width: The MLP's width.
    """

    centre: Tensor
    reward_range: Tensor

    def __init__(self, size: tuple[int, int], objects: int, width: int) -> None:
        super().__init__()
        self.side = max(size)
        self.pairs = list(combinations(range(objects), 2))
        self.network = mlp(4 * objects + 2 * len(self.pairs), width, 2)
        self.register_buffer("centre", torch.tensor(size[::-1]) / 2)
        self.register_buffer("reward_range", torch.tensor([0.0, 1.0]))

    @property
    def reward_scale(self) -> Tensor:
        return (self.reward_range[1] - self.reward_range[0]) / 4

    def forward(self, poses: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward [...] and the logit of success [...] for poses [...,K,3]."""
        positions = 8 * (poses[..., :2] - self.centre) / self.side
        angles = poses[..., 2]
        offsets = [2 * (positions[..., first, :] - positions[..., second, :]) for first, second in self.pairs]
        features = torch.cat([positions.flatten(-2), 2 * angles.cos(), 2 * angles.sin(), *offsets], dim=-1)
        reward, success = self.network(features).float().unbind(dim=-1)
        return self.reward_range[0] + self.reward_scale * reward, 3 * success
