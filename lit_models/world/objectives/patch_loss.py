"""A squared error that tolerates small displacements.

Where it is unsure of an object's exact place, a network lowers the plain squared error by blurring the object. Here
each patch of the truth is compared with the prediction's most similar patch nearby, so a sharp object that is a pixel
off scores better than a blurred one. It is a local form of the completeness term of bidirectional similarity (Simakov
et al., CVPR 2008).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.precision import no_autocast

RADIUS = 2
PATCH = 7
"""The search radius along each axis, and the side of a patch, in latent pixels."""


def patch_errors(prediction: Tensor, truth: Tensor) -> Tensor:
    """Return the MSE [N] of frames [N,C,H,W], comparing each true pixel with the centre of its best-matching patch."""
    height, width = truth.shape[2:]
    offsets = 2 * RADIUS + 1
    padded = F.pad(prediction, (RADIUS,) * 4, mode="replicate")
    rows = torch.arange(height, device=truth.device)
    columns = torch.arange(width, device=truth.device)
    with torch.no_grad(), no_autocast(truth.device):
        moved = padded.unfold(2, height, 1).unfold(3, width, 1)
        differences = moved.new_empty(moved.shape)  # Left to choose the layout, torch loops over the offsets innermost.
        torch.sub(moved, truth[:, :, None, None], out=differences)
        errors = differences.square_().sum(dim=1).flatten(1, 2)
        # Products with band matrices sum over each patch several times as fast as pooling does on a CPU.
        patch_sums = _band(rows).to(errors) @ errors @ _band(columns).to(errors)
        best = patch_sums.min(dim=1).indices
        places = (rows[:, None] + best // offsets) * padded.shape[3] + columns + best % offsets
    matched = padded.flatten(2).gather(2, places.flatten(1)[:, None].expand(-1, truth.shape[1], -1))
    return (matched - truth.flatten(2)).square().mean(dim=(1, 2))


def _band(positions: Tensor) -> Tensor:
    """Return whether each pair of positions along an axis lies in one patch."""
    return (positions[:, None] - positions).abs() <= PATCH // 2
