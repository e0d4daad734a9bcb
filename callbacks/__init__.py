"""Callbacks, which also work on other people's modules."""

from .cache_writer import CacheWriter
from .checkpointer import Checkpointer
from .consolidation import MemoryConsolidation

__all__ = ["CacheWriter", "Checkpointer", "MemoryConsolidation"]
