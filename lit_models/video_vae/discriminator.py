"""The PatchGAN discriminator (Isola et al., 2017, arXiv 1611.07004), applied to each frame."""

from torch import Tensor, nn

from ..core.errors import UserError, require_at_least
from ..core.networks import arguments


class PatchDiscriminator(nn.Module):
    """Scores overlapping patches of each frame as real or reconstructed. The defaults are the published ones.

    Args:
        width: Channels of the first layer. They double at each further layer, up to 8 times as many.
        layers: How many convolutions halve the picture. Frames must be at least 3·2^layers pixels on each side.
    """

    def __init__(self, width: int = 64, layers: int = 4) -> None:
        super().__init__()
        self.init_args = arguments(locals())
        require_at_least(1, width=width, layers=layers)
        self.smallest_side = 3 * 2**layers
        widths = [width * min(2**layer, 8) for layer in range(layers + 1)]
        stack: list[nn.Module] = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        for layer in range(1, layers + 1):
            # The norm would cancel a bias, leaving Adam to amplify its gradient's rounding errors.
            conv = nn.Conv2d(widths[layer - 1], widths[layer], 4, 2 if layer < layers else 1, 1, bias=False)
            stack += [conv, nn.InstanceNorm2d(widths[layer]), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*stack, nn.Conv2d(widths[-1], 1, 4, 1, 1))
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.02) if name.endswith("weight") else nn.init.zeros_(parameter)

    def check_size(self, height: int, width: int) -> None:
        if min(height, width) < self.smallest_side:
            raise UserError(
                f"The discriminator needs frames of at least {self.smallest_side} pixels a side, and these are "
                f"{height}×{width}. Use larger frames or fewer --model.discriminator.layers."
            )

    def forward(self, video: Tensor) -> Tensor:
        """Video [B,3,T,H,W] to logits [B·T,1,h,w]."""
        return self.layers(video.transpose(1, 2).flatten(0, 1))
