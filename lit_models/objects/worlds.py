"""A batch of episodes of an object model, stepped one row at a time, and drawn only when someone looks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.errors import UserError
from ..core.resampling import resized, resized_frames
from ..state import StateHistory

if TYPE_CHECKING:
    from .module import ObjectModel

LEAST_EVIDENCE = 0.2
"""An object with less evidence is not in a picture, or is too hidden to start from."""
CHANGED = 0.02
"""Where the drawing has changed by less than this since the start, the first picture's own pixels are shown."""


class DrawnStart(NamedTuple):
    """An episode's first picture as it was drawn [3,h,w], and what the given one [3,H,W] has beyond that."""

    drawn: Tensor
    detail: Tensor


@dataclass(frozen=True)
class ObjectWorlds:
    """N episodes between two steps. No method changes it, so a copy costs nothing.

    Attributes:
        model: The trained model.
        history: The robots' states.
        poses: The objects' poses, [N,K,3].
        firsts: Each episode's first picture.
    """

    model: "ObjectModel"
    history: StateHistory
    poses: Tensor
    firsts: Sequence[DrawnStart]

    @classmethod
    @torch.inference_mode()
    def start(cls, model: "ObjectModel", pictures: Sequence[np.ndarray], states: np.ndarray) -> Self:
        """Begin from uint8 pictures [H,W,3] of any size, and states [N,S]. Refuse a picture that lacks an object."""
        scene, networks = model.parts
        frames = torch.cat([resized_frames(picture[None], scene.size) for picture in pictures])
        poses, evidence = scene.locate(frames)
        if (evidence < LEAST_EVIDENCE).any():
            number = int(evidence.amin(dim=0).argmin())
            raise UserError(
                f"Object {number + 1} of the model's {len(scene.turns)} is not in the picture. Start from one of the "
                "camera that it was trained on, with every object in view."
            )
        state = torch.tensor(states, dtype=torch.float32, device=model.device)
        history = StateHistory(state, torch.zeros_like(state), networks.dynamics.holding_action(state))
        worlds = cls(model, history, poses.to(model.device), ())
        firsts = []
        for drawn, picture in zip(worlds._drawn(), pictures, strict=True):
            given = torch.tensor(picture, device=model.device).permute(2, 0, 1).contiguous() / 255
            firsts.append(DrawnStart(drawn, given - resized(drawn[None], given.shape[1:])[0]))
        return replace(worlds, firsts=firsts)

    @classmethod
    def joined(cls, parts: Sequence["ObjectWorlds"]) -> Self:
        history = StateHistory(*(torch.cat(values) for values in zip(*(part.history for part in parts), strict=True)))
        firsts = [first for part in parts for first in part.firsts]
        return cls(parts[0].model, history, torch.cat([part.poses for part in parts]), firsts)

    def __len__(self) -> int:
        return len(self.poses)

    def __getitem__(self, number: int) -> Self:
        own = slice(number, number + 1)
        assert self.history.action is not None
        history = StateHistory(self.history.state[own], self.history.state_change[own], self.history.action[own])
        return replace(self, history=history, poses=self.poses[own], firsts=self.firsts[own])

    @torch.inference_mode()
    def after(self, actions: np.ndarray) -> Self:
        """Return the worlds after the rows [N,T,A]. An action beyond the recorded range is clipped to it."""
        _, networks = self.model.parts
        dynamics = networks.dynamics
        rows = torch.tensor(actions, dtype=torch.float32, device=self.poses.device)
        history = self.history
        poses = self.poses
        for row in rows.clamp(dynamics.action_low, dynamics.action_high).unbind(dim=1):
            history, poses = dynamics.step_finely(history, poses, row)
        return replace(self, history=history, poses=poses)

    @property
    def states(self) -> np.ndarray:
        return self.history.state.cpu().numpy().copy()

    @torch.inference_mode()
    def judged(self) -> dict[str, np.ndarray]:
        """Return each world's "reward" [N] and "success" [N], as far as the model has them as `judged_labels`."""
        _, networks = self.model.parts
        reward, logits = networks.judge(self.poses)
        values = {"reward": reward.clamp(*networks.judge.reward_range), "success": logits > 0}
        return {name: values[name].cpu().numpy() for name in self.model.judged_labels}

    @torch.inference_mode()
    def pictures(self, size: Sequence[int] | None = None) -> np.ndarray:
        """Return each world's picture, uint8 [N,H,W,3], by default at the camera's own height and width."""
        size = size or self.model.data.camera_size or self.firsts[0].detail.shape[1:]
        pictures = []
        for drawn, first in zip(self._drawn(), self.firsts, strict=True):
            red, green, blue = ((drawn - first.drawn).abs() > CHANGED).unbind()
            is_same = ~_dilated(red | green | blue)
            own_size = first.detail.shape[1:]
            detail = resized(is_same[None, None].float(), own_size) * first.detail
            picture = resized(resized(drawn[None], own_size) + detail, size)
            pictures.append((255 * picture).round().clamp(0, 255).byte())
        return torch.cat(pictures).permute(0, 2, 3, 1).contiguous().cpu().numpy()

    def _drawn(self) -> Tensor:
        _, networks = self.model.parts
        state = self.history.state
        dynamics = networks.dynamics
        return networks.renderer.pictures(dynamics.standardized(state), dynamics.place(state), self.poses)


def _dilated(mask: Tensor) -> Tensor:
    """Grow a mask [H,W] by two pixels. Shifts are several times as fast as pooling on a CPU."""
    for _ in range(2):
        padded = F.pad(mask, (1, 1, 1, 1))
        rows = padded[:-2] | padded[1:-1] | padded[2:]
        mask = rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:]
    return mask
