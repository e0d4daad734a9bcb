"""The language model with short- and long-term memory."""

from .batch import TextBatch
from .module import MemoryLM
from .pretrained import PretrainedWithMemory
from .transformer import MemoryTransformer

__all__ = ["MemoryLM", "MemoryTransformer", "PretrainedWithMemory", "TextBatch"]
