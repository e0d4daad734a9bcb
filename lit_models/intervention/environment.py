"""Logged conversations as a gymnasium environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

LARGEST = 1e6
"""The bound of the observation space, which is wide enough for an encoder's embeddings."""


class ConversationEnv(gymnasium.Env):
    """An episode is a conversation, and a step scores one of its turns. No action changes the turns that follow.

    Args:
        observations: [N,D], one observation for each turn.
        rewards: [N,A], the reward of each action at each turn.
        conversations: For each conversation, the indices of its turns, in order.
        max_turns: A longer conversation is truncated after this many turns.
    """

    def __init__(
        self, observations: np.ndarray, rewards: np.ndarray, conversations: Sequence[Sequence[int]], max_turns: int
    ) -> None:
        self.observations = observations
        self.rewards = rewards
        self.conversations = conversations
        self.max_turns = max_turns
        self.observation_space = gymnasium.spaces.Box(-LARGEST, LARGEST, observations.shape[1:], np.float32)
        self.action_space = gymnasium.spaces.Discrete(rewards.shape[1])
        self.conversation = 0
        self.turn = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.conversation = int(self.np_random.integers(len(self.conversations)))
        self.turn = 0
        return self.observations[self._row()].copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = float(self.rewards[self._row(), action])
        self.turn += 1
        terminated = self.turn >= len(self.conversations[self.conversation])
        truncated = not terminated and self.turn >= self.max_turns
        return self.observations[self._row()].copy(), reward, terminated, truncated, {}

    def _row(self) -> int:
        """Return the present turn's row, or the last turn's once the conversation has ended."""
        rows = self.conversations[self.conversation]
        return rows[min(self.turn, len(rows) - 1)]

    def state_dict(self) -> dict[str, int]:
        return {"conversation": self.conversation, "turn": self.turn}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Restore the position. The index wraps around, because a run may be resumed with fewer conversations."""
        self.conversation = state["conversation"] % len(self.conversations)
        self.turn = state["turn"]
