"""Playing training clips backwards, with the actions that would retrace them.

Demonstrations tie an object's fate to the arm's path: whenever the arm rises, it holds the object. Backwards, an open
hand rises and leaves the object, so only the gripper still tells the two apart. The network is told the direction,
since a push or a fall cannot be undone.
"""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TimeReversal:
    """Which clips are played backwards, and how their actions are laid out.

    Attributes:
        share: The probability that a clip is played backwards.
        rows: The number of the data set's action rows in a latent's action.
        is_velocity: Which numbers [A] of a latent's action are velocities. The others are position targets.
    """

    share: float
    rows: int
    is_velocity: np.ndarray

    def chooses(self, draw: int) -> bool:
        """Return whether the sample with this random seed is played backwards."""
        return np.random.default_rng([draw, 2]).random() < self.share

    def actions(self, recorded: np.ndarray, frames: np.ndarray) -> np.ndarray:
        """Return the actions [T,A] that lead to each of `frames` from the frame after it.

        `recorded` [N,A] holds the action that led to each frame of the episode, of which the first has none. A frame
        keeps the position targets that it had reached, and takes the opposite of the velocities that left it. Its
        rows are reversed too, so the last target lies a little beyond the frame, as it does for a robot that lags.
        """
        reaching = recorded[frames.clip(min=1)]
        leaving = recorded[(frames + 1).clip(max=len(recorded) - 1)]
        actions = np.where(self.is_velocity, -leaving, reaching)
        by_row = actions.reshape(len(frames), self.rows, -1)
        return by_row[:, ::-1].reshape(actions.shape)
