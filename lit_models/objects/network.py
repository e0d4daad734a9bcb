"""The three networks of an `ObjectModel`, and the loss of each."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.losses import charbonnier, masked_mean
from ..reward import judge_loss
from .batch import ObjectBatch, at_rows, first_history, mask_of
from .dynamics import STILL, ObjectDynamics
from .judge import Judge
from .renderer import SceneRenderer, opacity_of
from .scene import Scene

PIXELS_NEAR_ROBOT = 72
PIXELS_NEAR_OBJECTS = 24
"""Of each picture, only this many pixels are drawn in training."""
OPACITY_WEIGHT = 0.003
"""Where it makes no difference, the robot is transparent."""
NEAREST_PIXELS = 18
FAINTEST_LOGIT = -1.0
FADING_WEIGHT = 0.001
"""One of the pixels nearest to the robot's place must show it that much. A small robot may otherwise fade away in the
first updates, and then gets no gradient to bring it back."""
JUDGED_NOISE = 0.2
"""The judge learns from poses that are this many pixels off, as the predicted ones will be."""
CONTEXT_NOISE = 0.2
STATE_WEIGHT = 10.0
MISS_WEIGHT = 0.3
MISS_RADII = 1.5


class ObjectNetworks(nn.Module):
    """The renderer, the dynamics and the judge. They share no weights."""

    def __init__(self, scene: Scene, action_dim: int, movable: Sequence[int], width: int, robot_width: int) -> None:
        super().__init__()
        self.renderer = SceneRenderer(scene, robot_width)
        self.dynamics = ObjectDynamics(scene, action_dim, movable, width)
        self.judge = Judge(scene.size, len(scene.turns), width)

    def noise_shapes(self, batch: ObjectBatch) -> list[tuple[int, ...]]:
        """Return the shapes of the standard normal noise that `losses` takes."""
        clips, steps, _ = batch["action"].shape
        pixels = clips, batch["pictures"].shape[1], PIXELS_NEAR_ROBOT + PIXELS_NEAR_OBJECTS, 2
        return [pixels, tuple(batch["poses"].shape), (clips, steps, self.dynamics.context_dim)]

    def losses(self, batch: ObjectBatch, noise: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return each network's loss [B] on each clip."""
        pixel_noise, pose_noise, context_noise = noise
        dynamics_loss = self._dynamics_loss(batch, CONTEXT_NOISE * context_noise)
        return {
            "picture_loss": self._picture_loss(batch, pixel_noise),
            "dynamics_loss": dynamics_loss + MISS_WEIGHT * self._miss_loss(batch, pose_noise[:, 0]),
            "judge_loss": self._judge_loss(batch, pose_noise[:, 1:]),
        }

    def draw(self, batch: ObjectBatch, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Draw pixels [B·N,P,2] of the batch's pictures, from their recorded states and poses."""
        state = at_rows(batch["state"], batch["picture_rows"]).flatten(0, 1).float()
        poses = at_rows(batch["poses"], batch["picture_rows"]).flatten(0, 1).float()
        return self.renderer(self.dynamics.standardized(state), self.dynamics.place(state), poses, pixels)

    def _picture_loss(self, batch: ObjectBatch, noise: Tensor) -> Tensor:
        pixels = self._sampled_pixels(batch, noise).flatten(0, 1)
        colours, logits = self.draw(batch, pixels)
        columns, rows = pixels.long().unbind(dim=2)
        pictures = batch["pictures"].flatten(0, 1)
        truth = at_rows(pictures.flatten(1, 2), rows * pictures.shape[2] + columns) / 255
        errors = charbonnier((colours - truth).square().mean(dim=2), 0.022) + OPACITY_WEIGHT * opacity_of(logits)
        fading = (FAINTEST_LOGIT - logits[:, :NEAREST_PIXELS].amax(dim=1, keepdim=True)).relu()
        errors = errors + FADING_WEIGHT * fading
        return errors.view(len(batch["pictures"]), -1).mean(dim=1)

    def _sampled_pixels(self, batch: ObjectBatch, noise: Tensor) -> Tensor:
        """Scatter pixels around each object, and at all distances around the robot.

        The choice ignores the true picture. Choosing the pixels that differ from the background would teach the robot
        layer that they all do.
        """
        height, width = self.renderer.size
        device = noise.device
        robot = self.dynamics.place(at_rows(batch["state"], batch["picture_rows"]).float())
        spreads = max(height, width) * torch.logspace(-1.5, -0.2, PIXELS_NEAR_ROBOT, device=device)
        near_robot = robot[:, :, None] + spreads[:, None] * noise[:, :, :PIXELS_NEAR_ROBOT]
        objects = torch.arange(PIXELS_NEAR_OBJECTS, device=device) % len(self.dynamics.radii)
        centres = at_rows(batch["poses"], batch["picture_rows"])[:, :, objects, :2].float()
        near_objects = centres + 1.2 * self.dynamics.radii[objects, None] * noise[:, :, PIXELS_NEAR_ROBOT:]
        x, y = torch.cat([near_robot, near_objects], dim=2).nan_to_num(0, 0, 0).round().unbind(dim=3)
        return torch.stack([x % width, y % height], dim=3)

    def _dynamics_loss(self, batch: ObjectBatch, context_noise: Tensor) -> Tensor:
        """Predict the whole clip from its first row.

        The first poses get no noise. Learning to undo it would teach a gripper to attract what it has nearly missed.
        """
        dynamics = self.dynamics
        truth = batch["poses"].float()
        rollout = dynamics(first_history(batch), truth[:, 0], batch["action"].float(), context_noise)
        has_moved = (truth.diff(dim=1) * dynamics.scales).norm(dim=3) > STILL
        squared = ((rollout.poses - truth[:, 1:]) * dynamics.scales).square().sum(dim=3)
        pose_errors = torch.stack([charbonnier(squared[..., number], 0.1) for number in dynamics.movable], dim=2)
        moved = torch.stack([has_moved[..., number] for number in dynamics.movable], dim=2)
        gate_errors = F.binary_cross_entropy_with_logits(rollout.gates, moved.float(), reduction="none")
        state_errors = (rollout.states - batch["state"][:, 1:].float()).abs() / dynamics.robot.linear.state_scale()

        errors = pose_errors.mean(dim=2) / dynamics.robot_speed
        errors = errors + gate_errors.mean(dim=2) + STATE_WEIGHT * state_errors.mean(dim=2)
        return masked_mean(errors, mask_of(batch))

    def _miss_loss(self, batch: ObjectBatch, noise: Tensor) -> Tensor:
        """Put each object somewhere nearby, and teach its gate that the recorded step then misses it.

        Recordings seldom show a miss, so a gate would otherwise open for any hand that goes through the motions. As in
        noise-contrastive estimation, these samples are outweighed wherever real contacts are dense. A solid object
        gets none, since many of them would put the robot inside it.
        """
        shifts = F.pad(MISS_RADII * self.dynamics.radii[:, None] * noise[..., :2], (0, 1))
        poses = batch["poses"][:, 0].float() + shifts
        rollout = self.dynamics(first_history(batch), poses, batch["action"][:, :1].float())
        can_miss = torch.stack([contact.clearance == 0 for contact in self.dynamics.contacts])
        return (F.softplus(rollout.gates) * can_miss).mean(dim=(1, 2))

    def _judge_loss(self, batch: ObjectBatch, noise: Tensor) -> Tensor:
        scales = self.dynamics.scales
        pose_noise = JUDGED_NOISE * noise * (scales > 0) / scales.clamp_min(1e-6)
        reward, success = self.judge(batch["poses"][:, 1:].float() + pose_noise)
        return judge_loss(reward, success, batch, mask_of(batch), self.judge.reward_scale)
