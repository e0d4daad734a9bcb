"""Small behaviour-cloning policies for `ranking.py`: a convolution, a spatial softmax, and a chunk of actions."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from recordings import Episode
from torch import Tensor, nn
from true_tasks import CAMERA, STATE, Observation

BATCH = 48
HORIZON = 8
"""Every policy predicts this many actions, and carries out the first `chunk` of them."""
POINTS = 12


class Recipe(NamedTuple):
    """One training run. It gives a policy at each of its `updates`, as a user's checkpoints would."""

    demonstrations: int
    updates: tuple[int, ...]
    width: int
    chunk: int
    seed: int


class Policy(nn.Module):
    def __init__(self, state_dim: int, action_dim: int, width: int, chunk: int) -> None:
        super().__init__()
        self.arguments = {"state_dim": state_dim, "action_dim": action_dim, "width": width, "chunk": chunk}
        self.convolution = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=4),
            nn.GroupNorm(4, 16),
            nn.ReLU(),
            nn.Conv2d(16, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, POINTS, 3, padding=2, dilation=2),
        )
        self.head = nn.Sequential(
            nn.Linear(2 * POINTS + state_dim, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, HORIZON * action_dim),
        )
        for name, size in (("state", state_dim), ("action", action_dim)):
            self.register_buffer(f"{name}_mean", torch.zeros(size))
            self.register_buffer(f"{name}_std", torch.ones(size))

    def forward(self, pictures: Tensor, state: Tensor) -> Tensor:
        """Return standardised actions [B,HORIZON,A] for uint8 pictures [B,H,W,3]."""
        logits = self.convolution(pictures.permute(0, 3, 1, 2) / 64 - 2)
        weights = (4 * logits).flatten(2).softmax(dim=2)
        grid = torch.cartesian_prod(*(torch.linspace(-2, 2, side) for side in logits.shape[2:]))
        state = (state - self.state_mean) / self.state_std
        features = torch.cat([(weights @ grid).flatten(1), state], dim=1)
        return self.head(features).unflatten(1, (HORIZON, -1))

    @torch.no_grad()
    def act(self, observation: Observation) -> np.ndarray:
        actions = self(torch.tensor(observation[CAMERA])[None], torch.tensor(observation[STATE])[None])
        return (actions[0, : self.arguments["chunk"]] * self.action_std + self.action_mean).numpy()

    def save(self, path: Path) -> None:
        torch.save({"arguments": self.arguments, "weights": self.state_dict()}, path)

    @classmethod
    def load(cls, path: str | Path) -> "Policy":
        stored = torch.load(path, weights_only=True)
        policy = cls(**stored["arguments"])
        policy.load_state_dict(stored["weights"])
        return policy.eval()


def load_policy(path: str) -> Callable[[Observation], np.ndarray]:
    """Return a saved policy in the form that `litloom evaluate` takes."""
    torch.set_num_threads(1)
    return Policy.load(path).act


def examples(episodes: Sequence[Episode]) -> tuple[Tensor, Tensor, Tensor]:
    """Return every picture and state, and the actions [N,HORIZON,A] that followed it."""
    chunks = []
    for episode in episodes:
        last = len(episode["action"]) - 1
        rows = np.arange(last + 1)[:, None] + np.arange(HORIZON)
        chunks.append(episode["action"][rows.clip(max=last)])
    parts = [episode[CAMERA] for episode in episodes], [episode[STATE] for episode in episodes], chunks
    pictures, states, actions = (torch.from_numpy(np.concatenate(part)) for part in parts)
    return pictures, states, actions


def clone(episodes: Sequence[Episode], recipe: Recipe) -> Iterator[tuple[int, Policy]]:
    """Train, and yield the policy after each of the recipe's numbers of updates."""
    torch.manual_seed(recipe.seed)
    chosen = torch.randperm(len(episodes))[: recipe.demonstrations]
    pictures, states, actions = examples([episodes[number] for number in chosen])
    policy = Policy(states.shape[1], actions.shape[2], recipe.width, recipe.chunk)
    policy.state_mean.copy_(states.mean(dim=0))
    policy.state_std.copy_(states.std(dim=0).clamp_min(1e-3))
    policy.action_mean.copy_(actions.mean(dim=(0, 1)))
    policy.action_std.copy_(actions.std(dim=(0, 1)).clamp_min(1e-3))
    targets = (actions - policy.action_mean) / policy.action_std

    total = max(recipe.updates)
    optimizer = torch.optim.AdamW(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=total, pct_start=0.1)
    for update in range(1, total + 1):
        rows = torch.randint(len(pictures), (BATCH,))
        loss = (policy(pictures[rows], states[rows]) - targets[rows]).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if update in recipe.updates:
            yield update, policy


@torch.no_grad()
def validation_errors(policy: Policy, episodes: Sequence[Episode]) -> dict[str, float]:
    """Return the errors that a user might rank by, in the held-out actions' standard deviations."""
    pictures, states, actions = examples(episodes)
    predicted = torch.cat([policy(*batch) for batch in zip(pictures.split(256), states.split(256), strict=True)])
    differences = predicted * policy.action_std + policy.action_mean - actions
    differences = differences / actions.std(dim=(0, 1)).clamp_min(1e-3)
    parts = {"all": differences, "played": differences[:, : policy.arguments["chunk"]], "first": differences[:, :1]}
    errors = {}
    for name, part in parts.items():
        for kind, error in (("absolute", part.abs().mean()), ("squared", part.square().mean())):
            errors[f"{kind} error of {name} actions"] = float(error)
            errors[f"log {kind} error of {name} actions"] = float(error.log())
    return errors
