"""The autoregressive video world model."""

from .batch import WorldBatch
from .inference.simulator import Simulator
from .module import WorldModel
from .networks.transformer.network import WorldTransformer
from .networks.unet import WorldUNet
from .networks.warping import WarpingNetwork

__all__ = ["Simulator", "WarpingNetwork", "WorldBatch", "WorldModel", "WorldTransformer", "WorldUNet"]
