"""The LightningModules, and the networks that they take as arguments."""

from .core.errors import UserError
from .core.sharding import FSDP2Strategy
from .encoding import LatentEncoder, TextEncoder
from .memory_lm import MemoryLM, MemoryTransformer, PretrainedWithMemory, TextBatch
from .video_vae import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, VideoBatch, VideoVAE
from .world import WorldBatch, WorldModel, WorldTransformer

__all__ = [
    "CausalAutoencoder",
    "FSDP2Strategy",
    "LatentEncoder",
    "LightAutoencoder",
    "MemoryLM",
    "MemoryTransformer",
    "PatchDiscriminator",
    "PretrainedWithMemory",
    "TextBatch",
    "TextEncoder",
    "UserError",
    "VideoBatch",
    "VideoVAE",
    "WorldBatch",
    "WorldModel",
    "WorldTransformer",
]
