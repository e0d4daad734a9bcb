"""A world whose next frame is drawn from a Gaussian mixture, so that its flow is known exactly."""

import math

import torch
from torch import nn

from litloom.lit_models import WorldModel, WorldNetwork

MEANS = torch.tensor([[-1.5, -0.5], [1.5, -0.5], [0.0, 1.5]])
WEIGHTS = torch.tensor([0.5, 0.3, 0.2])
WIDTHS = torch.tensor([0.25, 0.45, 0.35])
CARRIED = 0.25
"""A frame is this share of the one before, plus a draw from the mixture."""


def mixture_clips(count, frames):
    """Return clips [count,frames,2,1,1]."""
    modes = torch.multinomial(WEIGHTS, count * frames, replacement=True).view(count, frames)
    clips = MEANS[modes] + WIDTHS[modes, None] * torch.randn(count, frames, 2)
    for frame in range(1, frames):
        clips[:, frame] += CARRIED * clips[:, frame - 1]
    return clips[..., None, None]


def draws_of(clips):
    """Return what the mixture added in each frame after the first, [N,2]."""
    return (clips[:, 1:] - CARRIED * clips[:, :-1]).reshape(-1, 2)


def weights_and_widths(draws):
    """Return each mode's share of the draws, and its width by their median distance from its mean."""
    distances, modes = torch.cdist(draws, MEANS).min(dim=1)
    weights = torch.bincount(modes, minlength=len(MEANS)) / len(draws)
    medians = torch.stack([distances[modes == mode].median() for mode in range(len(MEANS))])
    return weights, medians / math.sqrt(2 * math.log(2))


class MixtureFlow(WorldNetwork):
    """The exact velocity, plus a small network that starts at 0 and is all that a student can change."""

    def __init__(self, width=64):
        super().__init__()
        self.init_args = {"width": width}
        self.correction = nn.Sequential(
            nn.Linear(12, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2)
        )
        nn.init.zeros_(self.correction[-1].weight)
        nn.init.zeros_(self.correction[-1].bias)

    def required_settings(self):
        return {"chunk_latent_num": 1, "lone_first_frame": True, "prediction": "velocity"}

    def update(self, state, frames):
        return frames.latents[:, -1].flatten(1)

    def predict(self, state, frames):
        sigma = frames.timestep / 1000
        carried = CARRIED * state
        x = frames.latents.flatten(1) - (1 - sigma) * carried
        offsets = x[:, None] - (1 - sigma[..., None]) * MEANS
        variances = ((1 - sigma) * WIDTHS).square() + sigma.square()
        posterior = (WEIGHTS.log() - variances.log() - offsets.square().sum(dim=2) / (2 * variances)).softmax(dim=1)
        gain = (sigma - (1 - sigma) * WIDTHS.square()) / variances
        velocity = (posterior[..., None] * (gain[..., None] * offsets - MEANS)).sum(dim=1) - carried
        standardized = (posterior / variances.sqrt())[..., None] * offsets
        inputs = torch.cat([x, 4 * sigma - 2, 2 * posterior, standardized.flatten(1)], dim=1)
        return (velocity + self.correction(inputs)).view_as(frames.latents)


def exact_teacher():
    model = WorldModel(MixtureFlow(), sampling_shift=1)
    model.build({"video": mixture_clips(2, 2)})
    return model.eval()
