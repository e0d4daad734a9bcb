"""The autoregressive video world model."""

from .batch import WorldBatch
from .module import WorldModel
from .transformer import WorldTransformer

__all__ = ["WorldBatch", "WorldModel", "WorldTransformer"]
