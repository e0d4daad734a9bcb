"""The autoregressive video world model."""

from .batch import WorldBatch
from .module import WorldModel
from .simulator import Simulator
from .transformer import WorldTransformer
from .unet import WorldUNet
from .warping_network import WarpingNetwork

__all__ = ["Simulator", "WarpingNetwork", "WorldBatch", "WorldModel", "WorldTransformer", "WorldUNet"]
