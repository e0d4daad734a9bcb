"""The public callbacks. They also work with third-party LightningModules."""

from .cache_writer import CacheWriter
from .checkpointer import Checkpointer
from .consolidation import MemoryConsolidation

__all__ = ["CacheWriter", "Checkpointer", "MemoryConsolidation"]
