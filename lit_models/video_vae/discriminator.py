"""The PatchGAN discriminator (Isola et al., 2017, arXiv 1611.07004), on each frame or on short runs of frames."""

from typing import Any, Literal

from torch import Tensor, nn

from ..core.errors import UserError, require_at_least, require_choice
from ..core.networks import init_arguments


class PatchDiscriminator(nn.Module):
    """A PatchGAN discriminator, which scores patches as real or reconstructed. The defaults are the published ones.

    Args:
        width: Channels of the first layer. They double at each further layer, up to 8 times as many.
        layers: The number of convolutions that halve the resolution. Frames need at least 3·2^layers pixels a side.
        dims: 2 scores each frame alone. 3 also sees motion, and needs clips of at least 2·layers + 4 frames. In 3D, a
            single image is repeated to make a still clip.
    """

    def __init__(self, width: int = 64, layers: int = 4, dims: Literal[2, 3] = 2) -> None:
        super().__init__()
        self.init_args = init_arguments(locals())
        require_at_least(1, width=width, layers=layers)
        require_choice("dims", dims, (2, 3))
        self.dims = dims
        self.smallest_side = 3 * 2**layers
        conv: type[nn.Conv2d | nn.Conv3d]
        norm: type[nn.InstanceNorm2d | nn.InstanceNorm3d]
        halving: tuple[int, ...]
        if dims == 2:
            self.fewest_frames = 1
            halving = (2, 2)
            conv = nn.Conv2d
            norm = nn.InstanceNorm2d
        else:
            self.fewest_frames = 2 * layers + 4
            halving = (1, 2, 2)
            conv = nn.Conv3d
            norm = nn.InstanceNorm3d
        widths = [width * min(2**layer, 8) for layer in range(layers + 1)]
        stack: list[nn.Module] = [conv(3, width, 4, 2, 1), nn.LeakyReLU(0.2)]
        for layer in range(1, layers + 1):
            stride: Any = halving if layer < layers else 1
            # The norm would cancel a bias, leaving Adam to amplify its gradient's rounding errors.
            stack.append(conv(widths[layer - 1], widths[layer], 4, stride, 1, bias=False))
            stack += [norm(widths[layer]), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*stack, conv(widths[-1], 1, 4, 1, 1))
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.normal_(parameter, std=0.02)
            else:
                nn.init.zeros_(parameter)

    def check_size(self, frames: int, height: int, width: int) -> None:
        if 1 < frames < self.fewest_frames:
            raise UserError(
                f"The 3D discriminator needs clips of at least {self.fewest_frames} frames, and these have {frames}. "
                "Raise --data.clip_frames, or use fewer --model.discriminator.layers."
            )
        if min(height, width) < self.smallest_side:
            raise UserError(
                f"The discriminator needs frames of at least {self.smallest_side} pixels a side, and these are "
                f"{height}×{width}. Use larger frames or fewer --model.discriminator.layers."
            )

    def forward(self, video: Tensor) -> Tensor:
        """Video [B,3,T,H,W] to logits [B·T,1,h,w], or in 3D [B,1,t,h,w]."""
        if self.dims == 2:
            return self.layers(video.transpose(1, 2).flatten(0, 1))
        frames = max(video.shape[2], self.fewest_frames)
        return self.layers(video.expand(-1, -1, frames, -1, -1))
