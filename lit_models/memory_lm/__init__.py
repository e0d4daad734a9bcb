"""Language models with memory: a frozen one with a datastore, and one with short- and long-term memory."""

from .batch import TextBatch
from .frozen_lm import FrozenLM
from .knn_lm import KNNLM
from .module import MemoryLM
from .pretrained import PretrainedWithMemory
from .transformer import MemoryTransformer

__all__ = ["KNNLM", "FrozenLM", "MemoryLM", "MemoryTransformer", "PretrainedWithMemory", "TextBatch"]
