"""The LightningModules, and the networks that they take as arguments."""

from .core.errors import UserError
from .core.sharding import FSDP2Strategy
from .detector import DialogueBatch, RiskDetector
from .encoding import LatentEncoder, TextEncoder
from .intervention import InterventionPolicy
from .memory_lm import MemoryLM, MemoryTransformer, PretrainedWithMemory, TextBatch
from .ppo import PPO
from .video_vae import CausalAutoencoder, LightAutoencoder, PatchDiscriminator, VideoBatch, VideoVAE
from .world import WorldBatch, WorldModel, WorldTransformer

__all__ = [
    "PPO",
    "CausalAutoencoder",
    "DialogueBatch",
    "FSDP2Strategy",
    "InterventionPolicy",
    "LatentEncoder",
    "LightAutoencoder",
    "MemoryLM",
    "MemoryTransformer",
    "PatchDiscriminator",
    "PretrainedWithMemory",
    "RiskDetector",
    "TextBatch",
    "TextEncoder",
    "UserError",
    "VideoBatch",
    "VideoVAE",
    "WorldBatch",
    "WorldModel",
    "WorldTransformer",
]
