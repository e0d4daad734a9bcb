"""The autoregressive video world model."""

from .batch import Controls, Frames, InputSpec, WorldBatch
from .distillation.module import WorldDistiller
from .inference.simulator import Simulator
from .module import WorldModel
from .networks.interface import WorldNetwork
from .networks.transformer.network import WorldTransformer
from .networks.unet import WorldUNet
from .networks.warping import WarpingNetwork

__all__ = [
    "Controls",
    "Frames",
    "InputSpec",
    "Simulator",
    "WarpingNetwork",
    "WorldBatch",
    "WorldDistiller",
    "WorldModel",
    "WorldNetwork",
    "WorldTransformer",
    "WorldUNet",
]
