"""The autoregressive video world model."""

from .batch import WorldBatch
from .module import WorldModel
from .simulator import Simulator
from .transformer import WorldTransformer
from .unet import WorldUNet

__all__ = ["Simulator", "WorldBatch", "WorldModel", "WorldTransformer", "WorldUNet"]
