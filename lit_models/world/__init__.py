"""The autoregressive video world model."""

from .batch import WorldBatch
from .module import WorldModel
from .simulator import Simulator
from .transformer import WorldTransformer
from .unet import WorldUNet
from .warp_unet import WarpingUNet

__all__ = ["Simulator", "WarpingUNet", "WorldBatch", "WorldModel", "WorldTransformer", "WorldUNet"]
