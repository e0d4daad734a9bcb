"""The Fréchet distance between generated and true clips (Heusel et al., 2017), and the floor that chance gives it."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .scoring import DecodedClip

FRAMES = 8
FEWEST_CLIPS = 16
HALVINGS = 16
MOST_CLIPS_IN_A_HALF = 1024

FeatureMaps = Callable[[Tensor], Sequence[Tensor]]
"""Returns an image network's feature maps [N,C,h,w] of frames [N,3,H,W] in [-1,1]."""


def frechet_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared distance between Gaussians that are fitted to two sets of features [N,D].

    The trace of the root of the covariances' product is the nuclear norm of the centred sets' product. That needs no
    matrix root, and is exact with fewer samples than features.
    """
    ours, theirs = ((features - features.mean(dim=0)) / math.sqrt(len(features) - 1) for features in (first, second))
    shift = (first.mean(dim=0) - second.mean(dim=0)).square().sum()
    return shift + ours.square().sum() + theirs.square().sum() - 2 * torch.linalg.svdvals(ours @ theirs.T).sum()


def video_features(frames: Tensor, feature_maps: FeatureMaps) -> Tensor:
    """Return the features [D] of frames [T,3,H,W]: how those after the first look, and how they change."""
    parts = []
    for maps in feature_maps(frames.float().clamp(-1, 1)):
        parts.append(maps[1:].mean(dim=(0, 2, 3)))
        parts.append(maps.diff(dim=0).abs().mean(dim=(0, 2, 3)))
    return torch.cat(parts)


def clip_features(clip: DecodedClip, feature_maps: FeatureMaps) -> tuple[Tensor, Tensor]:
    """Return the features [D] of the rollout and of the truth, for each camera in turn."""
    scored = clip.scored.nonzero()[:, 0]
    if not len(scored):
        scored = scored.new_ones(1)
    places = torch.linspace(0, len(scored) - 1, min(FRAMES, len(scored)), device=scored.device).round().long()
    frames = torch.cat([scored[:1] - 1, scored[places]]).clamp(max=len(clip.truth) - 1)

    def features(video: Tensor) -> Tensor:
        return torch.cat([video_features(camera, feature_maps) for camera in clip.cameras.split(video[frames])])

    return features(clip.videos["psnr"]), features(clip.truth)


def frechet_scores(generated: Tensor, truth: Tensor) -> dict[str, float]:
    """Compare the features [N,D] of rollouts with those of their true clips. With too few, return nothing.

    The distance between finite sets is above 0 even if they come from one distribution, and falls with their size. So
    one half of the true clips is compared both with the other half's rollouts, and with that half itself.
    """
    if len(truth) < FEWEST_CLIPS:
        return {}
    order = truth.sum(dim=1).argsort(stable=True)  # The halves then do not depend on how ranks shared the clips.
    half = min(len(truth) // 2, MOST_CLIPS_IN_A_HALF)
    generator = torch.Generator().manual_seed(0)
    distances = []
    floors = []
    for _ in range(HALVINGS):
        shuffled = order[torch.randperm(len(order), generator=generator)]
        ours = shuffled[:half]
        theirs = shuffled[half : 2 * half]
        distances.append(frechet_distance(generated[ours], truth[theirs]))
        floors.append(frechet_distance(truth[ours], truth[theirs]))
    return {
        "frechet_distance": torch.stack(distances).mean().item(),
        "frechet_distance_floor": torch.stack(floors).mean().item(),
    }


def describe_frechet(scores: dict[str, float]) -> str:
    return (
        f"Its clips have a Fréchet distance of {scores['frechet_distance']:.3g} from true ones, where other true clips "
        f"have {scores['frechet_distance_floor']:.3g}."
    )
