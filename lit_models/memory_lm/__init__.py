"""Language models with memory: a frozen one with a datastore, and one with short- and long-term memory."""

from .common.batch import TextBatch
from .knn.frozen_lm import FrozenLM
from .knn.module import KNNLM
from .memory.module import MemoryLM
from .memory.pretrained import PretrainedWithMemory
from .memory.transformer import MemoryTransformer

__all__ = ["KNNLM", "FrozenLM", "MemoryLM", "MemoryTransformer", "PretrainedWithMemory", "TextBatch"]
